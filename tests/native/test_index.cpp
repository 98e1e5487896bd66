// Random steps, removals and reloads on a TableIndex and on the model, compared after each.
#include <memory>
#include <set>

#include "harness.hpp"
#include "host/threads.hpp"
#include "index_model.hpp"

namespace zch::test {
namespace {

struct Scenario {
  Policy policy;
  std::uint32_t first_bucket, buckets;
  std::size_t ids, largest_batch, rounds;
};

class Fuzzer {
 public:
  Fuzzer(const Scenario& scenario, std::uint64_t seed)
      : s_(scenario), random_(seed), index_(new_index()), model_(s_.buckets, {s_.policy}) {
    const auto offer = [&](Id id) {
      if (bucket(id) < s_.buckets) pool_.push_back(id);
    };
    for (Id id : {Id{0}, Id{-1}, INT64_MIN, INT64_MAX}) offer(id);
    while (pool_.size() < s_.ids) offer(static_cast<Id>(random_.next()));
  }

  std::uint64_t run() {
    for (std::size_t round = 0; round < s_.rounds; ++round) {
      const std::size_t choice = random_.below(20);
      if (choice == 0) {
        reload();
      } else if (choice <= 2) {
        remove(distinct_ids());
      } else if (choice == 5) {
        expire();
      } else if (choice == 6 && !s_.policy.aligned_slots) {
        take_out_and_load();
      } else if (choice == 7 || choice == 8) {
        compact();
      } else {
        step(choice <= 4);
      }
      compare();
    }
    std::vector<std::int64_t> fields;  // Not whole records, whose padding is arbitrary.
    for (Slot slot : index_->live().sorted_slots(0, s_.buckets)) {
      const Record record = index_->live()[slot];
      fields.insert(fields.end(), {record.id, record.last_step, record.last_clock, record.count});
    }
    return hash_of(fields);
  }

 private:
  std::uint32_t bucket(Id id) const { return bucket_of(id) - s_.first_bucket; }
  Slot stride() const { return *s_.policy.quota + 1; }

  std::unique_ptr<TableIndex> new_index() const {
    return std::make_unique<TableIndex>(s_.first_bucket, s_.buckets, s_.policy);
  }

  // Skewed, so that counts and ages differ.
  std::vector<Id> distinct_ids() {
    std::set<Id> chosen;
    for (std::size_t left = random_.below(s_.largest_batch + 1); left > 0; --left) {
      chosen.insert(pool_[random_.below(1 + random_.below(pool_.size()))]);
    }
    std::vector<Id> ids(chosen.begin(), chosen.end());
    random_.shuffle(ids);
    if (random_.below(2)) std::ranges::stable_sort(ids, {}, bucket_of);
    return ids;
  }

  void step(bool forced) {
    std::vector<Id> ids = distinct_ids();
    // The first steps' clocks are their numbers, for which the index keeps none.
    const std::int64_t clock = clock_ + (step_ < 10 ? 1 : random_.below(4));
    const bool repeats =
        s_.policy.quota && s_.policy.min_count == 1 && !forced && random_.below(2) == 0;
    std::vector<std::uint32_t> counts;
    std::vector<BucketModel::Counts> batches(s_.buckets);
    for (Id id : ids) {
      counts.push_back(random_.below(500) == 0 ? UINT32_MAX - 1 : 1 + random_.below(2));
      batches[bucket(id)][id] = counts.back();
    }
    for (std::size_t i = 0, distinct = ids.size(); repeats && i < distinct; ++i) {
      const std::uint32_t count = batches[bucket(ids[i])][ids[i]] = 1 + random_.below(3);
      ids.insert(ids.end(), count - 1, Id{ids[i]});
    }
    bool overflows = false;
    for (std::uint32_t b = 0; forced && b < s_.buckets; ++b) {
      overflows |= model_[b].overflows(batches[b], clock);
    }

    std::vector<Slot> found(ids.size());
    index_->live().find(ids, found.data());
    Plan plan =
        index_->plan(ids, step_ + 1, clock, forced, random_.below(2) ? found.data() : nullptr);
    CHECK(plan.overflow.has_value() == overflows);
    if (overflows) return;
    for (std::uint32_t b = 0; b < s_.buckets; ++b) {
      for (const auto& arrival : plan.arrivals(b)) CHECK(bucket(ids[arrival.position]) == b);
    }
    index_->reserve(plan);
    if (random_.below(10) == 0) return;  // A discarded step leaves no trace.
    ++step_, clock_ = clock;
    std::vector<Slot> slots(ids.size());
    std::vector<std::uint8_t> outcomes(ids.size());
    index_->commit(plan, repeats ? nullptr : counts.data(), slots.data(), outcomes.data());
    CHECK(index_->next_expiry() > clock_);

    std::map<Id, Outcome> admitted;
    for (std::uint32_t b = 0; b < s_.buckets; ++b) {
      for (const auto& [id, victim] : step_model(b, batches[b], forced)) {
        admitted[id] = victim ? kTookVictimSlot : kTookFreeSlot;
      }
    }
    std::map<Id, int> reported;  // At one of an ID's positions.
    for (std::size_t i = 0; i < ids.size(); ++i) reported[ids[i]] += outcomes[i];
    for (std::size_t i = 0; i < ids.size(); ++i) {
      CHECK(reported[ids[i]] == (admitted.contains(ids[i]) ? admitted[ids[i]] : kKept));
      if (admitted.contains(ids[i]) && !s_.policy.aligned_slots) slot_of_[ids[i]] = slots[i];
      CHECK(slots[i] == expected_slot(ids[i]));
      CHECK(slots[i] < static_cast<Slot>(plan.slot_end));
    }
  }

  // Aligned slots are visible, so they are predicted too: a newcomer takes the lowest free one.
  std::vector<BucketModel::Admission> step_model(std::uint32_t b, const BucketModel::Counts& batch,
                                                 bool forced) {
    if (!s_.policy.aligned_slots) return model_[b].step(batch, step_, clock_, forced);
    model_[b].expire(clock_);
    std::set<Slot> free;
    for (Slot i = 0; i + 1 < stride(); ++i) free.insert(b * stride() + i);
    for (const auto& entry : model_[b].live) free.erase(slot_of_.at(entry.first));
    const auto admissions = model_[b].step(batch, step_, clock_, forced);
    for (const auto& [id, victim] : admissions) {
      if (victim) free.insert(slot_of_.at(*victim));
      slot_of_[id] = free.extract(free.begin()).value();
    }
    return admissions;
  }

  void remove(const std::vector<Id>& ids) {
    index_->remove(ids, step_);
    for (Id id : ids) model_[bucket(id)].live.erase(id), model_[bucket(id)].pending.erase(id);
  }

  // A step that names no ID of this table. Often it lands on the bound, or just before.
  void expire() {
    const std::int64_t bound = index_->next_expiry();
    const std::uint64_t generation = index_->generation();
    const std::int64_t near = std::min(bound, clock_ + 6) - std::int64_t(random_.below(2));
    ++step_, clock_ = std::max(clock_, near);
    std::size_t gone = 0;
    for (BucketModel& model : model_) gone += model.expire(clock_);
    CHECK(index_->expire(step_, clock_) == gone);
    CHECK(index_->next_expiry() > clock_);
    CHECK(clock_ >= bound || index_->generation() == generation);
  }

  void compact() {
    const RecordSet& live = index_->live();
    live.for_moves([&](Slot from, Slot to) {
      CHECK(live[to].count == 0 && slot_of_.at(live[from].id) == from);
      slot_of_[live[from].id] = to;
    });
    const std::size_t before = index_->bytes();
    index_->compact();
    CHECK(live.free_slots() + index_->pending().free_slots() == 0 && index_->bytes() <= before);
    if (random_.below(4) == 0) index_->shed(step_);
  }

  // As a resize does: records arrive that are older than all that the index knows of.
  void take_out_and_load() {
    std::vector<Id> ids;
    std::vector<Record> records;
    for (Id id : distinct_ids()) {
      if (!model_[bucket(id)].live.contains(id)) continue;
      ids.push_back(id), records.push_back(model_[bucket(id)].live.at(id));
    }
    remove(ids);
    expire();
    for (const Record& record : records) model_[bucket(record.id)].live[record.id] = record;
    std::vector<Slot> slots(ids.size());
    index_->load(records, false, slots.data());
    for (std::size_t i = 0; i < ids.size(); ++i) slot_of_[ids[i]] = slots[i];
  }

  // As a checkpoint does, at times into a smaller quota.
  void reload() {
    if (s_.policy.quota > 1u && !s_.policy.aligned_slots) *s_.policy.quota -= random_.below(2);
    for (BucketModel& model : model_) model.policy = s_.policy, model.counters = {};
    index_ = new_index();
    if (s_.policy.aligned_slots) return load_aligned();
    for (bool pending : {false, true}) {
      std::vector<Record> records;
      for (const BucketModel& model : model_) {
        for (const auto& entry : pending ? model.pending : model.live) {
          records.push_back(entry.second);
        }
      }
      random_.shuffle(records);
      std::vector<Slot> slots(records.size());
      index_->load(records, pending, slots.data());
      for (std::size_t i = 0; i < slots.size(); ++i) slot_of_[Id{records[i].id}] = slots[i];
    }
    clock_ += random_.below(3);
    std::size_t dropped = 0;
    for (BucketModel& model : model_) dropped += model.trim(clock_);
    CHECK(index_->trim(step_, clock_) == dropped);
    CHECK(index_->next_expiry() > clock_);
  }

  void load_aligned() {
    std::vector<Record> records(s_.buckets * stride());
    for (BucketModel& model : model_) {
      model.pending.clear();
      for (const auto& [id, record] : model.live) records[slot_of_.at(id)] = record;
    }
    index_->load_aligned(records);
  }

  Slot expected_slot(Id id) const {
    return model_[bucket(id)].live.contains(id) ? slot_of_.at(id) : kNoSlot;
  }

  static void compare(const RecordSet& set, std::uint32_t b, const BucketModel::Records& model) {
    const std::vector<Slot> slots = set.sorted_slots(b, b + 1);
    CHECK(slots.size() == model.size() && set.size(b) == model.size());
    auto slot = slots.begin();
    for (const auto& [id, want] : model) {
      CHECK(set.find(id) == *slot);
      const Record& got = set[*slot++];
      CHECK(got.id == id && got.count == want.count);
      CHECK(got.last_step == want.last_step && got.last_clock == want.last_clock);
    }
  }

  void compare() {
    const auto counters = index_->counters_if_any();
    std::int64_t next_expiry = INT64_MAX;
    for (std::uint32_t b = 0; b < s_.buckets; ++b) {
      compare(index_->live(), b, model_[b].live);
      compare(index_->pending(), b, model_[b].pending);
      CHECK((counters.empty() ? TableIndex::Counters{} : counters[b]) == model_[b].counters);
      next_expiry = std::min(next_expiry, model_[b].next_expiry());
    }
    CHECK(index_->next_expiry() <= next_expiry);
    CHECK(next_expiry < INT64_MAX || index_->next_expiry() == INT64_MAX);
    std::vector<Slot> slots(pool_.size());
    index_->live().find(pool_, slots.data());
    for (std::size_t i = 0; i < pool_.size(); ++i) CHECK(slots[i] == expected_slot(pool_[i]));
    if (!s_.policy.aligned_slots) return;
    std::vector<std::int64_t> aligned(pool_.size());
    const auto missing = static_cast<std::size_t>(std::ranges::count(slots, kNoSlot));
    CHECK(index_->live().find_aligned(pool_, aligned.data()) == missing);
    for (std::size_t i = 0; i < pool_.size(); ++i) {
      const Slot spare = (bucket(pool_[i]) + 1) * stride() - 1;
      CHECK(aligned[i] == (slots[i] == kNoSlot ? spare : slots[i]));
    }
  }

  Scenario s_;
  Random random_;
  std::unique_ptr<TableIndex> index_;
  std::vector<BucketModel> model_;
  std::vector<Id> pool_;
  std::map<Id, Slot> slot_of_;
  std::int64_t step_ = 0, clock_ = 0;
};

Scenario random_scenario(Random& random, std::uint64_t seed) {
  Policy policy;
  policy.eviction = static_cast<Eviction>(seed % 3);
  if (random.below(5) > 0) policy.quota = 1 + random.below(random.below(2) ? 8 : 120);
  if (random.below(2)) policy.ttl = random.below(25);
  if (random.below(2)) policy.min_count = 2 + random.below(4);
  policy.aligned_slots = policy.quota && random.below(3) == 0;
  const std::uint32_t buckets = 1 + random.below(3);
  const std::uint32_t first_bucket = random.below(kBuckets - buckets + 1);
  const std::size_t ids = (1 + random.below(4)) * buckets * policy.quota.value_or(60) + 2;
  return {policy, first_bucket, buckets, ids, 1 + random.below(ids), 100};
}

void refuses_misuse() {
  const Id own = 7;
  Id foreign = own;
  while (bucket_of(foreign) == bucket_of(own)) ++foreign;
  TableIndex index(bucket_of(own), 1, {});
  CHECK(throws([&] { index.plan({&foreign, 1}, 1, 1, false); }));

  Slot slots[2];
  Plan plan = index.plan({&own, 1}, 1, 1, false);
  const Record twice[] = {{own, 0, 0, 1}, {own, 0, 0, 1}};
  CHECK(throws([&] { index.load(twice, false, slots); }));
  const std::uint32_t count = 1;
  std::uint8_t outcome;
  CHECK(throws<std::logic_error>([&] { index.commit(plan, &count, slots, &outcome); }));
}

}  // namespace

void test_index() {
  const std::vector<std::string> levels = simd_names();
  for (std::uint64_t seed = 0; seed < 120; ++seed) {
    Random random(seed);
    set_simd(levels[random.below(levels.size())]);
    run("index, seed " + std::to_string(seed),
        [&] { Fuzzer(random_scenario(random, seed), seed).run(); });
  }
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    const Policy policy{2, static_cast<Eviction>(seed % 3), 10 * seed, seed % 4 == 0 ? 2u : 1u};
    const std::uint32_t buckets = seed % 2 ? kBuckets : 96;
    run("index, few IDs a step in many buckets, seed " + std::to_string(seed),
        [&] { Fuzzer({policy, 0, buckets, 4 * buckets, buckets / 8, 120}, seed).run(); });
  }
  run("index, more pending counts than a bucket keeps",
      [] { Fuzzer({{20, Eviction::kLru, std::nullopt, 6}, 3, 1, 12000, 9000, 12}, 1).run(); });
  run_everywhere("index, batches large enough for threads",
                 [] { return Fuzzer({{}, 0, kBuckets, 40000, 60000, 3}, 2).run(); });
  run("index refuses misuse", refuses_misuse);
}

}  // namespace zch::test
