#include <limits>
#include <utility>

#include "harness.hpp"
#include "host/reduce.hpp"

namespace zch::test {
namespace {

void test_dim(std::size_t dim) {
  constexpr std::size_t kRows = 50;
  Random random(dim);
  const std::vector<float> table = random.floats(kRows * dim);
  std::vector<RowPointer> rows;
  for (std::size_t r = 0; r < kRows; ++r) rows.push_back(&table[r * dim]);
  // Enough work to be split between threads.
  const std::size_t segments = 200000 / (dim + 8);
  std::vector<std::int32_t> index, starts{0};
  for (std::size_t s = 0; s < segments; ++s) {
    for (auto left = random.below(5); left > 0; --left) index.push_back(random.below(kRows));
    starts.push_back(index.size());
  }
  const std::vector<float> weights = random.floats(index.size());

  std::vector<float> gathered, sums(segments * dim), weighted(sums), thirds;
  std::vector<RowPointer> chosen;
  for (std::size_t s = 0; s < segments; ++s) {
    for (std::int32_t k = starts[s]; k < starts[s + 1]; ++k) {
      chosen.push_back(rows[index[k]]);
      for (std::size_t j = 0; j < dim; ++j) {
        const float value = rows[index[k]].floats()[j];
        gathered.push_back(value);
        sums[s * dim + j] += value;
        weighted[s * dim + j] += weights[k] * value;
      }
    }
  }
  for (float sum : sums) thirds.push_back(sum / 3);
  Layout of_terms, of_sums;
  of_terms.add(index.size(), dim), of_sums.add(segments, dim);

  run_everywhere("reductions, dim " + std::to_string(dim), [&] {
    std::vector<float> out(gathered.size());
    gather_rows(of_terms, chosen.data(), out.data());
    CHECK(out == gathered);
    out.resize(sums.size());
    Terms terms{rows.data(), index.data(), starts.data(), weights.data(), index.size()};
    CHECK(sum_terms(of_sums, terms, out.data()) && out == weighted);
    const std::uint64_t hash = hash_of(out);
    terms.weights = nullptr;
    CHECK(sum_terms(of_sums, terms, out.data()) && out == sums);
    divide(out, 3);
    CHECK(out == thirds);
    terms.divisor = 3;
    CHECK(sum_terms(of_sums, terms, out.data()) && out == thirds);
    return hash_of(out, hash);
  });
}

std::uint64_t finds_non_finite_values() {
  using Limits = std::numeric_limits<float>;
  std::vector<float> values(400003, Limits::max());
  CHECK(all_finite(values));
  for (float bad : {Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()}) {
    for (std::size_t at : {0, 17, 99999, 100000, 250000, 399999, 400000, 400002}) {
      values[at] = bad;
      CHECK(!all_finite(values));
      values[at] = Limits::max();
    }
  }
  const std::int32_t index[] = {0, 1}, starts[] = {0, 2};
  const RowPointer rows[] = {&values[0], &values[1]};
  Layout layout;
  layout.add(1, 1);
  float sum;
  CHECK(!sum_terms(layout, {rows, index, starts, nullptr, 2}, &sum));
  return 0;
}

std::uint64_t bounds_moderate_values() {
  for (std::size_t size = 1; size < 70; ++size) {
    std::vector<float> values(size, -0x1.fffffep39f);
    CHECK(all_moderate(values));
    for (float& value : values) {
      const float kept = std::exchange(value, -0x1p40f);
      CHECK(!all_moderate(values));
      value = kept;
    }
  }
  return 0;
}

std::uint64_t bounds_indices() {
  CHECK(all_within({}, 0, 0));
  std::vector<std::int32_t> indices(70, 1);
  indices[0] = 0;
  for (std::int32_t& index : indices) {
    for (std::int32_t bad : {-1, 2, INT32_MIN, INT32_MAX}) {
      const std::int32_t kept = std::exchange(index, bad);
      CHECK(!all_within(indices, 0, 2));
      index = kept;
    }
  }
  CHECK(all_within(indices, 0, 2));
  return 0;
}

}  // namespace

void test_reduce() {
  for (std::size_t dim : {1, 3, 15, 16, 17, 64, 2049}) test_dim(dim);
  run_everywhere("non-finite values", finds_non_finite_values);
  run_everywhere("moderate values", bounds_moderate_values);
  run_everywhere("bounds on indices", bounds_indices);
}

}  // namespace zch::test
