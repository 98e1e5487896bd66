// The checks that a worker makes on a share from the wire, and the share's norms.
#include <cmath>
#include <numeric>

#include "harness.hpp"
#include "host/share.hpp"

namespace zch::test {
namespace {

using Ints = std::vector<std::int32_t>;
using Numbers = std::vector<TableNumber>;

Share two_tables(const Ints& sizes, const std::vector<Id>& ids, const Ints& dims = {3, 64}) {
  return Share(Numbers{10, 20}, dims, sizes, ids);
}

void refuses_parts_that_do_not_fit() {
  for (const Ints& sizes : {Ints{2}, {1, 0}, {1, 2}, {-1, 3}, {1, 1, 0}, {INT32_MAX, INT32_MAX}}) {
    CHECK(throws([&] { two_tables(sizes, {1, 2}); }));
  }
  for (const Ints& dims : {Ints{3}, {0, 3}, {3, -1}, {3, kMaxDim + 1}}) {
    CHECK(throws([&] { two_tables({1, 1}, {1, 2}, dims); }));
  }
  CHECK(throws([] { Share(Numbers{1, 2, 1}, Ints{1, 1, 1}, Ints{0, 0, 0}, {}); }));
  CHECK(two_tables({0, 2}, {1, 2}, {1, kMaxDim}).layout.floats() == 2 * kMaxDim);
  CHECK(Share({}, {}, {}, {}) == Share());
}

void equality_covers_every_part() {
  const Share share = two_tables({1, 1}, {1, 2});
  CHECK(share == two_tables({1, 1}, {1, 2}));
  CHECK(share != two_tables({2, 0}, {1, 2}) && share != two_tables({1, 1}, {1, 3}));
  CHECK(share != two_tables({1, 1}, {1, 2}, {3, 63}));
  CHECK(share != Share(Numbers{10, 21}, Ints{3, 64}, Ints{1, 1}, std::vector<Id>{1, 2}));
}

std::uint64_t finds_strays() {
  std::vector<Id> ids;
  Id below = 0, above = 0;
  for (Id id = 0; ids.size() < 70; ++id) {
    if (bucket_of(id) >= 256 && bucket_of(id) < 512) ids.push_back(id);
  }
  while (bucket_of(below) != 255) ++below;
  while (bucket_of(above) != 512) ++above;
  CHECK(!two_tables({30, 40}, ids).find_stray(256, 512));
  for (std::size_t at = 0; at < ids.size(); ++at) {
    const Id kept = std::exchange(ids[at], at % 2 ? below : above);
    CHECK(two_tables({30, 40}, ids).find_stray(256, 512) == at);
    ids[at] = kept;
  }
  return 0;
}

void finds_repeats_within_a_table_only() {
  std::vector<Id> ids(900);
  std::iota(ids.begin(), ids.begin() + 600, -100);
  std::iota(ids.begin() + 600, ids.end(), -100);
  CHECK(!two_tables({600, 300}, ids).find_repeat() && !Share().find_repeat());
  for (std::size_t at : {1, 599, 601, 899}) {
    const Id kept = std::exchange(ids[at], -100);
    CHECK(two_tables({600, 300}, ids).find_repeat() == at);
    ids[at] = kept;
  }
}

std::uint64_t sums_squares_by_bucket(std::int32_t dim) {
  // Enough work to be split between threads.
  const std::int32_t rows = 280000 / (dim + 16);
  std::vector<Id> ids(rows + 100);
  std::iota(ids.begin(), ids.end(), 0);
  const Share share = two_tables({rows, 100}, ids, {dim, 5});
  const std::vector<float> values = Random(dim).floats(share.layout.floats());
  std::vector<double> expected(kBuckets);
  const float* value = values.data();
  for (const Id id : ids) {
    for (auto left = id < rows ? dim : 5; left > 0; --left, ++value) {
      expected[bucket_of(id)] += double{*value} * *value;
    }
  }
  const std::vector<double> squares = share.squares(values.data(), Ints{1, 0}, 0, kBuckets);
  for (std::size_t b = 0; b < kBuckets; ++b) {
    CHECK(std::abs(squares.at(b) - expected[b]) <= 1e-10 * expected[b]);
  }
  CHECK(throws([&] { share.squares(values.data(), Ints{2}, 0, kBuckets); }));
  CHECK(throws([&] { share.squares(values.data(), Ints{0}, 0, kBuckets + 1); }));
  CHECK(throws([&] { share.squares(values.data(), Ints{0}, 0, 1); }));
  return hash_of(squares);
}

}  // namespace

void test_share() {
  run("share refuses parts that do not fit", refuses_parts_that_do_not_fit);
  run("share equality", equality_covers_every_part);
  run_everywhere("share finds strays", finds_strays);
  run("share finds repeats", finds_repeats_within_a_table_only);
  for (std::int32_t dim : {1, 15, 17, 64, 2049}) {
    run_everywhere("squares, dim " + std::to_string(dim),
                   [=] { return sums_squares_by_bucket(dim); });
  }
}

}  // namespace zch::test
