// What an index says of its own memory.
#include "harness.hpp"
#include "host/table_index.hpp"

namespace zch::test {
namespace {

void step_on_new_ids(TableIndex& index, Random& random, std::size_t count, std::int64_t step,
                     std::int64_t clock) {
  std::vector<Id> ids;
  while (ids.size() < count) {
    if (const Id id = random.next(); bucket_of(id) < index.live().buckets()) ids.push_back(id);
  }
  Plan plan = index.plan(ids, step, clock, false);
  index.reserve(plan);
  std::vector<Slot> slots(count);
  std::vector<std::uint8_t> outcomes(count);
  index.commit(plan, std::vector(count, 1u).data(), slots.data(), outcomes.data());
}

void parts_come_on_first_need() {
  Random random(1);
  TableIndex index(0, kBuckets, {5, Eviction::kLfu, 2});
  CHECK(index.bytes() == sizeof(TableIndex) && index.bytes() < 1024);
  CHECK(index.growth_bound(0, 0) == 0);
  step_on_new_ids(index, random, 1, 1, 1);
  CHECK(index.pending().bytes() == 0);
  // Per bucket: a map's extent and size, the oldest clocks, and the counters that expiry needs.
  CHECK(index.bytes() > 52 * kBuckets && index.bytes() < 58 * kBuckets);

  const std::size_t before = index.bytes();
  CHECK(index.expire(2, 4) == 1 && index.bytes() == before + index.removals().bytes());
}

void compaction_gives_all_back() {
  Random random(2);
  TableIndex index(0, 8, {{}, Eviction::kNone, 1});
  step_on_new_ids(index, random, 8, 1, 1);
  const std::size_t small = index.bytes();
  step_on_new_ids(index, random, 20'000, 2, 2);
  step_on_new_ids(index, random, 8, 3, 3);
  CHECK(index.expire(4, 4) == 20'000 && index.bytes() > 100 * small);
  index.compact();
  index.shed(4);
  CHECK(index.live().slot_end() == 8 && index.bytes() < 1.2 * small);
  CHECK(!index.removals().reaches(0, 3) && index.removals().reaches(0, 4));
}

void growth_stays_within_its_bound(std::uint32_t buckets, std::size_t per_step, bool pending) {
  Random random(buckets + per_step);
  TableIndex index(0, buckets, {{}, Eviction::kNone, 1000, pending ? 2u : 1u});
  const std::size_t most = std::min<std::size_t>(4000 * buckets, 60000);
  for (std::int64_t step = 1; step <= 300 && step * per_step <= most; ++step) {
    const std::size_t before = index.bytes();
    const std::size_t bound = index.growth_bound(per_step, pending ? per_step : 0);
    step_on_new_ids(index, random, per_step, step, step + 1);
    CHECK(index.bytes() <= before + bound);
  }
}

}  // namespace

void test_index_bytes() {
  run("index parts come on first need", parts_come_on_first_need);
  run("a compaction gives all back", compaction_gives_all_back);
  for (std::uint32_t buckets : {1u, 8u, 96u, kBuckets}) {
    for (std::size_t per_step : {1, 20, 200, 3000}) {
      run("growth bound, " + std::to_string(buckets) + " buckets, " + std::to_string(per_step),
          [=] {
            growth_stays_within_its_bound(buckets, per_step, false);
            growth_stays_within_its_bound(buckets, per_step, true);
          });
    }
  }
}

}  // namespace zch::test
