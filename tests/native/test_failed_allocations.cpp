// Fails each allocation of a run in turn, once and for good. Only a call that changes no record may
// throw, and the run must go on to what an undisturbed one gives.
#include <algorithm>
#include <map>
#include <numeric>

#include "calls.hpp"
#include "engines.hpp"
#include "failing_allocations.hpp"
#include "host/page_pool.hpp"
#include "host/pooling.hpp"

namespace zch::test {
namespace {

struct Fault {
  long nth = 0;
  bool for_good = false;
};

struct Attempt {
  long allocations;
  bool threw;
};

template <class Work>
Attempt under(Fault fault, const Work& work) {
  fail_allocations(fault.nth, fault.for_good);
  try {
    work();
  } catch (const std::bad_alloc&) {
    return {stop_failing_allocations(), true};
  } catch (...) {
    stop_failing_allocations();
    throw;
  }
  return {stop_failing_allocations(), false};
}

// `trial` starts afresh, and returns how many allocations it met.
template <class Trial>
void for_each_fault(const Trial& trial) {
  for (bool for_good : {false, true}) {
    long nth = 1;
    while (trial(Fault{nth, for_good}) >= nth) ++nth;
    CHECK(nth > 1);
  }
}

// All that a checkpoint would hold. Where a record sits does not enter.
std::uint64_t digest_of(HostEngine& engine) {
  std::uint64_t digest = 0;
  for (const auto& table : engine.index().open_tables()) {
    std::vector<std::int64_t> lines;
    for (const RecordSet* set : {&table->index.live(), &table->index.pending()}) {
      for (const Slot slot : set->sorted_slots(0, set->buckets())) {
        const Record record = (*set)[slot];
        CHECK(set->find(record.id) == slot);
        lines.insert(lines.end(), {record.id, record.count, record.last_step, record.last_clock,
                                   set == &table->index.live()});
      }
    }
    const auto slots = table->index.live().sorted_slots(0, table->index.live().buckets());
    std::vector<float> weights(slots.size() * table->rows.dim());
    std::vector<float> state(slots.size() * table->rows.state_dim());
    table->rows.copy_out(slots, weights.data(), state.data());
    if (!lines.empty()) digest += hash_of(lines, hash_of(weights, hash_of(state)));
    for (const auto& counters : table->index.counters_if_any()) {
      digest += counters[0] + (counters[1] << 20) + (counters[2] << 40);
    }
  }
  return digest;
}

// One shard of two buckets, with a table for each way in which records come and go.
class Run {
 public:
  static constexpr std::int64_t kSteps = 12;

  Run() : engine_(new_engine()) {}

  static std::unique_ptr<HostEngine> new_engine() { return engine_of(specs(), 0, kBuckets / 2); }
  HostEngine& engine() { return *engine_; }
  void replace(std::unique_ptr<HostEngine> engine) { engine_ = std::move(engine); }

  // A step with its lookup, its hand-over to a watcher, and a compaction.
  long step(std::int64_t number, Fault fault = {}) {
    const StepKind kind = number % 6 == 4   ? StepKind::kRemove
                          : number % 6 == 0 ? StepKind::kAssign
                                            : StepKind::kUpdate;
    const std::int64_t clock = number < 3 ? number : number < 8 ? 2 * number : 3 * number;
    Share share = share_for(number, kind);
    const std::vector<float> rows = Random(number).floats(share.layout.floats());
    std::vector<std::uint32_t> counts(share.ids.size(), 1 + number % 2);
    for (std::size_t i = 0; number > 2 && i < counts.size(); i += 5) counts[i] = 0;
    const std::vector<double> rates(specs().size(), 0.25);
    const StepValues values{counts.data(), rows.data(), std::nullopt, rates.data(), rates.data()};
    const std::uint64_t before = fault.nth ? digest_of(*engine_) : 0;

    bool committing = false;
    const Attempt attempt = under(fault, [&] {
      engine_->read(share, false);
      StepPlan plan = engine_->index().plan(share, kind, number, clock,
                                            kind == StepKind::kUpdate ? counts.data() : nullptr);
      engine_->reserve(plan);
      committing = true;
      engine_->commit(plan, values, number - 1, [] {});
      compact_all(*engine_);
    });
    if (!attempt.threw) {
      check_displaced(number, fault);
    } else {
      CHECK(!committing && digest_of(*engine_) == before);
      step(number);
    }
    return attempt.allocations;
  }

  std::uint64_t steps(std::int64_t first, std::int64_t last) {
    for (std::int64_t number = first; number <= last; ++number) step(number);
    return digest_of(*engine_);
  }

  // Per step and set: the IDs that a watcher heard of.
  std::map<std::pair<std::int64_t, int>, std::vector<Id>> displaced;

 private:
  static std::vector<TableSpec> specs() {
    return {spec_of(1, 3, Rule::kAdam), spec_of(2, 2, Rule::kAdagrad, {12, Eviction::kLru, {}}),
            spec_of(3, 2, Rule::kSgd, {12, Eviction::kLfu, {}, 2}),
            spec_of(4, 5, Rule::kMomentum, {{}, Eviction::kNone, 4, 2}),
            spec_of(5, 1, Rule::kSgd, {5, Eviction::kNone, 7})};
  }

  static Share share_for(std::int64_t number, StepKind kind) {
    static const std::vector<Id> pool = [] {
      std::vector<Id> ids;
      for (Id id = 0; ids.size() < 90; ++id) {
        if (bucket_of(id) < 2) ids.push_back(id);
      }
      return ids;
    }();
    Random random(number);
    std::vector<TableNumber> tables;
    std::vector<std::int32_t> dims, sizes;
    std::vector<Id> ids, shuffled = pool;
    for (const TableSpec& spec : specs()) {
      // An assignment evicts none, and a table that a step does not name expires all the same.
      if ((kind == StepKind::kAssign && spec.policy.quota) || (spec.policy.ttl && number == 8)) {
        continue;
      }
      random.shuffle(shuffled);
      const std::int32_t size = kind == StepKind::kRemove ? 50 : 10 + random.below(30);
      tables.push_back(spec.number), dims.push_back(spec.dim), sizes.push_back(size);
      ids.insert(ids.end(), shuffled.begin(), shuffled.begin() + size);
    }
    return Share(tables, dims, sizes, ids);
  }

  // A watcher hears of all that changed, or else that it did not.
  void check_displaced(std::int64_t number, Fault fault) {
    for (const auto& table : engine_->index().open_tables()) {
      for (bool pending : {false, true}) {
        try {
          std::vector<Id> ids;
          for (const auto& each : table->index.take_displaced(pending)) {
            ids.push_back(each.record.id);
          }
          std::ranges::sort(ids);
          if (!ids.empty()) displaced[{number, 2 * table->spec.number + pending}] = ids;
        } catch (const std::bad_alloc&) {
          CHECK(fault.nth > 0);
          displaced[{number, 2 * table->spec.number + pending}] = {};
        }
      }
    }
  }

  std::unique_ptr<HostEngine> engine_;
};

// A log that says it reaches back to a step lists the same IDs, whatever failed.
void check_removals(HostEngine& engine, HostEngine& reference, std::int64_t since) {
  for (const auto& table : engine.index().open_tables()) {
    const TableIndex& other = reference.index().open(table->spec.number).index;
    for (std::uint32_t b = 0; b < 2; ++b) {
      if (!table->index.removals().reaches(b, since) || !other.removals().reaches(b, since))
        continue;
      CHECK(table->index.removed_since(b, b + 1, since) == other.removed_since(b, b + 1, since));
    }
  }
}

void steps_are_refused_or_whole(std::int64_t number) {
  Run reference, at_step;
  const std::uint64_t last = reference.steps(1, Run::kSteps), next = at_step.steps(1, number);
  for_each_fault([&](Fault fault) {
    Run run;
    run.steps(1, number - 1);
    const long allocations = run.step(number, fault);
    CHECK(digest_of(run.engine()) == next);
    check_removals(run.engine(), at_step.engine(), number - 1);
    CHECK(run.steps(number + 1, Run::kSteps) == last);
    CHECK(run.displaced.size() == reference.displaced.size());
    for (const auto& [key, ids] : run.displaced) {
      CHECK(ids.empty() || ids == reference.displaced.at(key));
    }
    return allocations;
  });
}

void the_run_has_every_way_of_leaving() {
  Run run;
  run.steps(1, Run::kSteps);
  const auto counted = [&](TableNumber table, TableIndex::Counter counter) {
    return run.engine().index().open(table).index.counters()[0][counter] > 0;
  };
  CHECK(counted(2, TableIndex::kEvicted) && counted(3, TableIndex::kEvicted));
  CHECK(counted(4, TableIndex::kExpired) && counted(5, TableIndex::kRejected));
}

// As a checkpoint or a journal does. A load that fails is begun again, in an empty engine.
std::unique_ptr<HostEngine> loaded_from(HostEngine& saved, std::int64_t step) {
  auto engine = Run::new_engine();
  for (const auto& from : saved.index().open_tables()) {
    OpenTable& to = engine->index().open(from->spec.number);
    for (bool pending : {false, true}) {
      const RecordSet& set = pending ? from->index.pending() : from->index.live();
      const std::vector<Slot> sources = set.sorted_slots(0, 2);
      std::vector<Record> records;
      for (const Slot slot : sources) records.push_back(set[slot]);
      std::vector<Slot> slots(records.size());
      to.index.load(records, pending, slots.data());
      if (pending) continue;
      std::vector<float> weights(slots.size() * to.rows.dim());
      std::vector<float> state(slots.size() * to.rows.state_dim());
      from->rows.copy_out(sources, weights.data(), state.data());
      to.rows.reserve(slots.size());
      to.rows.copy_in(slots, weights.data(), state.data());
    }
    std::ranges::copy(from->index.counters_if_any(), to.index.counters().begin());
    to.index.trim(step, 2 * step);
    engine->index().recount(to);
  }
  return engine;
}

void a_load_fails_or_is_whole() {
  const std::uint64_t last = Run().steps(1, Run::kSteps);
  Run saved;
  const std::uint64_t digest = saved.steps(1, 7);
  for_each_fault([&](Fault fault) {
    Run run;
    const auto load = [&] { run.replace(loaded_from(saved.engine(), 7)); };
    const Attempt attempt = under(fault, load);
    if (attempt.threw) load();
    CHECK(digest_of(run.engine()) == digest && run.steps(8, Run::kSteps) == last);
    return attempt.allocations;
  });
}

// With no quota, a bucket's limit on pending counts rises within the step that admits rows.
void a_commit_needs_no_larger_map() {
  std::vector<Id> ids;
  for (Id id = 0; ids.size() < 9000; ++id) {
    if (bucket_of(id) == 0) ids.push_back(id);
  }
  std::vector<std::uint32_t> counts(ids.size(), 1);
  std::fill_n(counts.begin(), 2000, 2);
  TableIndex index(0, 1, {{}, Eviction::kNone, {}, 2});
  Plan plan = index.plan(ids, 1, 1, false);
  index.reserve(plan);
  std::vector<Slot> slots(ids.size());
  std::vector<std::uint8_t> outcomes(ids.size());
  const auto commit = [&] { index.commit(plan, counts.data(), slots.data(), outcomes.data()); };
  CHECK(under({1, true}, commit).allocations == 0 && index.pending().size() == 7000);
}

void arrays_grow_and_shrink_or_stay(std::size_t small, std::size_t large) {
  for_each_fault([&](Fault fault) {
    PageArray<std::uint8_t> array;
    array.reserve(small);
    std::fill_n(array.data(), small, 7);
    const Attempt attempt = under(fault, [&] {
      array.reserve(large);
      array.shrink(small);
    });
    CHECK(array.capacity() >= small && std::count(array.data(), &array[small], 7) == long(small));
    return attempt.allocations;
  });
}

// Large enough for threads, and for buffers that go back to their cache.
void batches_fail_or_are_whole() {
  Random random(1);
  Call call;
  for (const std::int32_t dim : {4, 8}) {
    call.add_random(random, call.add_table(dim), Pooling::kSum, 10'000, 30'000);
  }
  const auto ids_of = [&] {
    const Batch batch = call.batch(2);
    return std::vector(batch.shares[1].ids.begin(), batch.shares[1].ids.end());
  };
  set_thread_count(1);
  const std::vector<Id> expected = ids_of();
  set_thread_count(7);  // More than have been started.
  for_each_fault([&](Fault fault) {
    std::vector<Id> ids;
    const Attempt attempt = under(fault, [&] { ids = ids_of(); });
    CHECK(attempt.threw || ids == expected);
    return attempt.allocations;
  });
  CHECK(ids_of() == expected);
}

}  // namespace

void test_failed_allocations() {
  run("the failing run has every way of leaving", the_run_has_every_way_of_leaving);
  for (std::int64_t number = 1; number <= 9; ++number) {
    run("failed allocations in step " + std::to_string(number),
        [=] { steps_are_refused_or_whole(number); });
  }
  run("failed allocations in a load", a_load_fails_or_is_whole);
  run("a commit needs no larger map", a_commit_needs_no_larger_map);
  run("failed allocations in a batch", batches_fail_or_are_whole);
  run("failed allocations in an array", [] {
    arrays_grow_and_shrink_or_stay(100, kPoolFrom);
#if defined(__linux__)
    arrays_grow_and_shrink_or_stay(kPoolFrom, kOwnPagesFrom);
    arrays_grow_and_shrink_or_stay(kOwnPagesFrom, 3 * kOwnPagesFrom);
#endif
  });
}

}  // namespace zch::test
