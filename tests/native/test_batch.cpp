#include <algorithm>
#include <map>
#include <numeric>

#include "batch.hpp"
#include "harness.hpp"

namespace zch::test {
namespace {

void test_deduplicate(const std::string& name, const std::vector<Id>& ids) {
  std::map<Id, std::uint32_t> counts;
  std::vector<Id> expected;
  for (Id id : ids) {
    if (counts[id]++ == 0) expected.push_back(id);
  }
  std::ranges::stable_sort(expected, {}, bucket_of);

  run_everywhere("deduplicate " + name, [&] {
    std::vector<Id> distinct(ids.size());
    std::vector<std::uint32_t> got_counts(ids.size());
    std::vector<std::int32_t> inverse(ids.size()), starts(kBuckets + 1);
    distinct.resize(
        deduplicate(ids, {distinct.data(), got_counts.data(), inverse.data(), starts.data()}));
    CHECK(distinct == expected);
    CHECK(starts.front() == 0 && starts.back() == std::ssize(distinct));
    for (std::size_t i = 0; i < ids.size(); ++i) CHECK(distinct.at(inverse[i]) == ids[i]);
    for (std::int32_t i = 0; i < std::ssize(distinct); ++i) {
      CHECK(got_counts[i] == counts[distinct[i]]);
      CHECK(starts[bucket_of(distinct[i])] <= i && i < starts[bucket_of(distinct[i]) + 1]);
    }
    return hash_of(inverse, hash_of(starts));
  });
}

void groups_positions_stably() {
  Random random(1);
  std::vector<std::int32_t> keys(1000), starts(301), positions(1000), expected(1000);
  for (auto& key : keys) key = random.below(300);
  std::iota(expected.begin(), expected.end(), 0);
  std::ranges::stable_sort(expected, {}, [&](std::int32_t position) { return keys[position]; });
  group_positions(keys, starts, positions.data());
  CHECK(positions == expected);
  for (int k = 0; k < 300; ++k) CHECK(starts[k + 1] - starts[k] == std::ranges::count(keys, k));
  for (std::int32_t bad : {-1, 300}) {
    keys[5] = bad;
    CHECK(throws([&] { group_positions(keys, starts, positions.data()); }));
  }
}

}  // namespace

void test_batch() {
  test_deduplicate("nothing", {});
  test_deduplicate("extremes", {0, -1, INT64_MIN, INT64_MAX, -1, 0, INT64_MIN});
  test_deduplicate("one ID repeated", std::vector<Id>(1000, 42));
  for (std::size_t size : {1, 255, 257, 70001}) {
    Random random(size);
    std::vector<Id> ids(size);
    for (Id& id : ids) id = random.below(1 + random.below(size)) << 22;
    test_deduplicate(std::to_string(size) + " IDs", ids);
  }
  std::vector<Id> one_bucket;
  for (Id id = 0; one_bucket.size() < 3000; ++id) {
    if (bucket_of(id) == kBuckets - 1) one_bucket.push_back(id);
  }
  test_deduplicate("one bucket", one_bucket);
  run("group_positions", groups_positions_stably);
}

}  // namespace zch::test
