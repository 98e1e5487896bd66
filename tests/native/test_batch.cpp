#include <algorithm>
#include <map>

#include "harness.hpp"
#include "host/batch.hpp"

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
    std::vector<std::int32_t> positions(ids.size()), firsts(ids.size() + 1);
    distinct.resize(deduplicate(ids, {distinct.data(), got_counts.data(), inverse.data(),
                                      positions.data(), firsts.data(), starts.data()}));
    CHECK(firsts.front() == 0 && std::ranges::is_sorted(starts));
    CHECK(distinct == expected);
    CHECK(starts.front() == 0 && starts.back() == std::ssize(distinct));
    for (std::size_t i = 0; i < ids.size(); ++i) CHECK(distinct.at(inverse[i]) == ids[i]);
    for (std::int32_t i = 0; i < std::ssize(distinct); ++i) {
      CHECK(got_counts[i] == counts[distinct[i]]);
      CHECK(firsts[i + 1] - firsts[i] == std::int64_t{got_counts[i]});
      for (std::int32_t k = firsts[i]; k < firsts[i + 1]; ++k) {
        CHECK(inverse.at(positions[k]) == i && (k == firsts[i] || positions[k - 1] < positions[k]));
      }
      CHECK(starts[bucket_of(distinct[i])] <= i && i < starts[bucket_of(distinct[i]) + 1]);
    }
    return hash_of(inverse, hash_of(starts));
  });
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
  one_bucket.resize(40000, one_bucket.back());  // Some threads' buckets are all empty.
  test_deduplicate("one bucket, on threads", one_bucket);
}

}  // namespace zch::test
