// What an index tells of its changes, against copies of its records from each step.
#include <map>
#include <set>
#include <tuple>

#include "harness.hpp"
#include "host/table_index.hpp"

namespace zch::test {
namespace {

constexpr std::uint32_t kFirst = 5, kCount = 3;

// ID -> (slot, last step, last clock, count).
using Copy = std::map<Id, std::tuple<Slot, std::int64_t, std::int64_t, std::uint32_t>>;

void put(Copy& copy, Slot slot, const Record& r) {
  CHECK(copy.emplace(r.id, Copy::mapped_type{slot, r.last_step, r.last_clock, r.count}).second);
}

Copy copy_of(const RecordSet& records) {
  Copy copy;
  for (Slot slot : records.sorted_slots(0, kCount)) put(copy, slot, records[slot]);
  return copy;
}

class Run {
 public:
  Run(const Policy& policy, std::size_t ids, std::size_t largest_batch)
      : index_(kFirst, kCount, policy), largest_batch_(largest_batch) {
    while (pool_.size() < ids) {
      if (const Id id = random_.next(); bucket_of(id) - kFirst < kCount) pool_.push_back(id);
    }
  }

  void steps(std::int64_t count) {
    for (std::int64_t step = 1; step <= count; ++step) {
      const std::int64_t watched = std::int64_t(random_.below(step + 1)) - 1;
      index_.watch(watched < 0 ? std::nullopt : std::optional(watched));
      take_step(step);
      copies_.push_back({copy_of(index_.live()), copy_of(index_.pending())});
      for (bool pending : {false, true}) check_displaced(pending, step, watched);
      check_touched(index_.live(), step), check_touched(index_.pending(), step);
      check_removed(step - 1), check_removed(random_.below(step + 1));
    }
    CHECK(removals_checked_ > 0);
  }

 private:
  void take_step(std::int64_t step) {
    random_.shuffle(pool_);
    const std::span<const Id> ids(pool_.data(), random_.below(largest_batch_ + 1));
    if (random_.below(5) == 0) {
      index_.expire(step, step);
      return index_.remove(ids, step);
    }
    Plan plan = index_.plan(ids, step, step, false);
    index_.reserve(plan);
    std::vector<Slot> slots(ids.size());
    std::vector<std::uint8_t> outcomes(ids.size());
    index_.commit(plan, std::vector(ids.size(), 1u).data(), slots.data(), outcomes.data());
  }

  void check_displaced(bool pending, std::int64_t step, std::int64_t watched) {
    Copy expected = copies_[step - 1][pending], found;
    const Copy& now = copies_[step][pending];
    std::erase_if(expected, [&](const auto& old) {
      const auto at = now.find(old.first);
      return std::get<1>(old.second) > watched || (at != now.end() && at->second == old.second);
    });
    for (const auto& [record, slot, _] : index_.take_displaced(pending)) put(found, slot, record);
    CHECK(found == expected);
    CHECK(index_.take_displaced(pending).empty());
  }

  void check_touched(const RecordSet& records, std::int64_t step) {
    std::vector<std::int64_t> floors;
    while (floors.size() < kCount) floors.push_back(std::int64_t(random_.below(step + 2)) - 1);
    for (std::int64_t& floor : floors) floor = random_.below(3) ? floor : RecordSet::kNoStep;
    std::vector<Slot> expected = records.sorted_slots(0, kCount);
    std::erase_if(expected, [&](Slot slot) {
      return records[slot].last_step <= floors[records.local_bucket(records[slot].id)];
    });
    CHECK(records.touched_after(floors) == expected);
    std::vector<std::int64_t> counts(kCount, -1);
    records.count_touched_after(floors, counts.data());
    for (Slot slot : expected) --counts[records.local_bucket(records[slot].id)];
    CHECK(counts == std::vector<std::int64_t>(kCount));
  }

  void check_removed(std::int64_t since) {
    const auto held = [&](Id id) {
      return copies_.back()[0].contains(id) || copies_.back()[1].contains(id);
    };
    const std::vector<Id> listed = index_.removed_since(0, kCount, since);
    const std::set<Id> gone(listed.begin(), listed.end());
    CHECK(gone.size() == listed.size());
    CHECK(std::ranges::is_sorted(listed, {}, [](Id id) { return std::pair(bucket_of(id), id); }));
    for (Id id : gone) CHECK(!held(id));
    for (const Copy& then : copies_[since]) {
      for (const auto& [id, _] : then) {
        if (held(id) || !index_.removals().reaches(bucket_of(id) - kFirst, since)) continue;
        CHECK(gone.contains(id));
        ++removals_checked_;
      }
    }
  }

  Random random_{1};
  TableIndex index_;
  std::size_t largest_batch_, removals_checked_ = 0;
  std::vector<Id> pool_;
  std::vector<std::array<Copy, 2>> copies_{1};  // By step: the live records, and the pending.
};

void log_forgets_only_what_it_admits_to() {
  RemovalLog log(2);
  CHECK(log.bytes() == 0 && log.reaches(0, 0));
  constexpr std::int64_t kPerStep = 3, kRecords = 400, kBound = 64 + kRecords / 4;
  constexpr std::int64_t kOneBucket = 36;
  for (Id id = 0; id < 2000; ++id) {
    const std::int64_t step = 1 + id / kPerStep;
    log.note(0, id, step, kRecords);
    CHECK(log.bytes() <= kBound * 16 + kOneBucket && log.reaches(1, 0));
    CHECK(log.reaches(0, 0) == (id < kBound));
    for (std::int64_t since = 0; since <= step; ++since) {
      const std::int64_t after = std::max<std::int64_t>(0, id + 1 - since * kPerStep);
      std::int64_t listed = 0;
      log.since(0, since, [&](Id) { ++listed; });
      CHECK(log.reaches(0, since) == (listed == after));
      CHECK(log.reaches(0, since) || after > kBound / 2);
    }
  }
}

}  // namespace

void test_changes() {
  run("removal log", log_forgets_only_what_it_admits_to);
  run("changes, unbounded", [] { Run({}, 600, 100).steps(150); });
  run("changes, lru", [] { Run({20, Eviction::kLru, {}}, 600, 150).steps(150); });
  run("changes, lfu and min_count", [] { Run({9, Eviction::kLfu, {}, 2}, 300, 90).steps(150); });
  run("changes, ttl and rejections", [] { Run({9, Eviction::kNone, 3, 2}, 300, 90).steps(150); });
  run("changes, full pending set", [] { Run({1, Eviction::kLru, {}, 9}, 15000, 600).steps(130); });
  run("changes, bad ranges", [] {
    const TableIndex index(kFirst, kCount, {});
    CHECK(throws([&] { index.removed_since(0, kCount + 1, 0); }));
    CHECK(throws([&] { index.live().touched_after({}); }));
  });
}

}  // namespace zch::test
