// What a shard does across its tables: opening them, expiry, its memory figure and its plans.
#include <numeric>

#include "engines.hpp"

namespace zch::test {
namespace {

std::size_t size_of(HostEngine& engine, const TableSpec& spec) {
  return engine.index().open(spec.number).index.live().size();
}

void check_footprint(const ShardIndex& index) {
  Footprint total;
  for (const auto& table : index.open_tables()) total += table->footprint();
  CHECK(total.index == index.footprint().index && total.rows == index.footprint().rows);
}

std::uint64_t tables_that_a_step_does_not_name_expire() {
  const TableSpec busy = spec_of(1, 4, Rule::kSgd);
  const TableSpec brief = spec_of(2, 4, Rule::kSgd, {{}, Eviction::kNone, 2});
  const TableSpec lasting = spec_of(3, 8, Rule::kSgd, {{}, Eviction::kNone, 5});
  const TableSpec waiting = spec_of(4, 8, Rule::kSgd, {{}, Eviction::kNone, 3, 2});
  const auto engine = engine_of({busy, brief, lasting, waiting});
  ShardIndex& index = engine->index();
  update(*engine, share_of(waiting, {1}), 1);
  update(*engine, share_of(lasting, {1, 2}), 2);
  update(*engine, share_of(brief, {1, 2, 3}), 3);
  update(*engine, share_of(brief, {3}), 4);
  for (std::int64_t step = 5; step <= 9; ++step) {
    // Every kind of step moves the clock, even one with no tables.
    if (step % 3 == 0) update(*engine, share_of(busy, {1}), step);
    if (step % 3 == 1) take_step(*engine, share_of(busy, {2}), StepKind::kRemove, step);
    if (step % 3 == 2) take_step(*engine, Share(), StepKind::kUpdate, step);
    CHECK(size_of(*engine, brief) == (step < 6 ? 3u : step < 7 ? 1u : 0u));
    CHECK(size_of(*engine, lasting) == (step < 8 ? 2u : 0u));
    CHECK(index.open(waiting.number).index.pending().size() == 0);
    check_footprint(index);
  }
  CHECK(index.open(brief.number).last_change == 7 && index.open(lasting.number).last_change == 8);
  return 0;
}

void a_watcher_hears_of_expiry_in_other_tables() {
  const TableSpec idle = spec_of(1, 4, Rule::kSgd);
  const TableSpec brief = spec_of(2, 4, Rule::kSgd, {{}, Eviction::kNone, 1});
  const auto engine = engine_of({idle, brief});
  ShardIndex& index = engine->index();
  update(*engine, share_of(idle, {1}), 1);
  update(*engine, share_of(brief, {1, 2}), 2);
  const Share nothing;
  StepPlan plan = index.plan(nothing, StepKind::kUpdate, 3, 100);
  index.reserve(plan);
  CHECK(size_of(*engine, brief) == 2);
  index.commit(plan, nullptr, 2);
  OpenTable& table = index.open(brief.number);
  CHECK(plan.changed == std::vector{table.ordinal} &&
        table.index.take_displaced(false).size() == 2);
}

void a_table_costs_nothing_until_its_first_write() {
  const TableSpec spec = spec_of(1, 4, Rule::kAdam), unused = spec_of(2, 4, Rule::kAdam);
  const auto engine = engine_of({spec, unused});
  ShardIndex& index = engine->index();
  std::vector<Id> ids(500);
  std::iota(ids.begin(), ids.end(), 0);
  Share share = share_of(spec, ids);
  read(*engine, share, false);
  take_step(*engine, share, StepKind::kRemove, 1);
  update(*engine, share_of(spec, {}), 2);
  const Footprint growth = index.plan(share, StepKind::kUpdate, 3, 3).growth;
  CHECK(index.open_tables().empty() && index.footprint().index == 0);

  update(*engine, share, 3);
  CHECK(index.open_tables().size() == 1 && index.footprint().index <= growth.index);
  CHECK(index.footprint().rows == resident_bytes(500 * 4 * 12) &&
        growth.rows == index.footprint().rows);
}

void slots_of_an_earlier_lookup_are_not_trusted() {
  const TableSpec spec = spec_of(1, 4, Rule::kSgd);
  const auto engine = engine_of({spec}), other = engine_of({spec});
  Share share = share_of(spec, {1});
  update(*engine, share, 1);
  read(*engine, share, false);
  CHECK(update(*other, share, 1).outcomes[0] == kTookFreeSlot);
  take_step(*engine, share, StepKind::kRemove, 2);
  CHECK(update(*engine, share, 3).outcomes[0] == kTookFreeSlot);
}

void a_full_table_rejects_updates_and_refuses_assignments() {
  const TableSpec spec = spec_of(1, 4, Rule::kSgd, {1, Eviction::kNone, {}});
  Id rival = 2;
  while (bucket_of(rival) != bucket_of(1)) ++rival;
  const auto engine = engine_of({spec});
  update(*engine, share_of(spec, {1}), 1);
  const Share share = share_of(spec, {1, rival});
  const StepPlan updated = update(*engine, share, 2);
  CHECK(updated.slots[1] == kNoSlot && updated.parts[0].rejected == 1);
  StepPlan plan = engine->index().plan(share, StepKind::kAssign, 3, 3);
  CHECK(plan.overflow == 1 && throws<std::logic_error>([&] { engine->reserve(plan); }));
}

void refuses_misuse() {
  const TableSpec spec = spec_of(1, 4, Rule::kSgd);
  const auto engine = engine_of({spec});
  ShardIndex& index = engine->index();
  const Share share = share_of(spec, {1, 2});
  StepPlan stale = index.plan(share, StepKind::kUpdate, 1, 1);
  CHECK(throws<std::logic_error>([&] { index.commit(stale, nullptr, std::nullopt); }));
  for (std::int64_t step : {1, 2}) {  // Before the table is open, and after.
    for (const TableSpec& wrong : {spec_of(2, 4, Rule::kSgd), spec_of(1, 5, Rule::kSgd)}) {
      Share unknown = share_of(wrong, {1});
      CHECK(throws([&] { engine->read(unknown, false); }));
      CHECK(throws([&] { index.plan(unknown, StepKind::kUpdate, step, step); }));
    }
    update(*engine, share, step);
  }
  CHECK(throws<std::logic_error>([&] { index.reserve(stale); }));
  for (const std::vector<std::int32_t>& positions : {std::vector{1, 0}, {-1}, {2}}) {
    CHECK(throws([&] { index.initial_vectors(share, positions); }));
  }
  const auto elsewhere = engine_of({spec}, (bucket_of(1) + 1) % kBuckets, kBuckets);
  CHECK(throws([&] { update(*elsewhere, share, 1); }));
  const auto replica = engine_of({spec}, 0, 1, RowFormat::kInt8);
  CHECK(throws<std::logic_error>([&] { update(*replica, share, 1); }));
}

}  // namespace

void test_shard_index() {
  run_everywhere("tables that a step does not name expire",
                 tables_that_a_step_does_not_name_expire);
  run("a watcher hears of expiry in other tables", a_watcher_hears_of_expiry_in_other_tables);
  run("a table costs nothing until its first write", a_table_costs_nothing_until_its_first_write);
  run("slots of an earlier lookup are not trusted", slots_of_an_earlier_lookup_are_not_trusted);
  run("a full table rejects and refuses", a_full_table_rejects_updates_and_refuses_assignments);
  run("shard index refuses misuse", refuses_misuse);
}

}  // namespace zch::test
