#include <cmath>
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
  const ConstRows rows{table.data(), kRows, dim};
  // Enough work to be split between threads.
  const std::size_t segments = 200000 / (dim + 8);
  std::vector<std::int32_t> index, starts{0};
  for (std::size_t s = 0; s < segments; ++s) {
    for (auto left = random.below(5); left > 0; --left) index.push_back(random.below(kRows));
    starts.push_back(index.size());
  }
  const std::vector<float> weights = random.floats(index.size());

  std::vector<float> gathered, sums(segments * dim), weighted(sums), thirds;
  std::vector<double> squares(segments);
  for (std::size_t s = 0; s < segments; ++s) {
    for (std::int32_t k = starts[s]; k < starts[s + 1]; ++k) {
      for (std::size_t j = 0; j < dim; ++j) {
        const float value = rows[index[k]][j];
        gathered.push_back(value);
        sums[s * dim + j] += value;
        weighted[s * dim + j] += weights[k] * value;
        squares[s] += double{value} * value;
      }
    }
  }
  for (float sum : sums) thirds.push_back(sum / 3);

  run_everywhere("reductions, dim " + std::to_string(dim), [&] {
    std::vector<float> out(gathered.size());
    gather_rows(rows, index, out.data());
    CHECK(out == gathered);
    out.resize(sums.size());
    CHECK(sum_segments({rows, index, starts, weights.data()}, out.data()) && out == weighted);
    const std::uint64_t hash = hash_of(out);
    CHECK(sum_segments({rows, index, starts, nullptr}, out.data()) && out == sums);
    divide(out, 3);
    CHECK(out == thirds);
    std::vector<double> norms(segments);
    sum_squares(rows, index, starts, norms.data());
    for (std::size_t s = 0; s < segments; ++s) {
      CHECK(std::abs(norms[s] - squares[s]) <= 1e-10 * squares[s]);
    }
    return hash_of(norms, hash_of(out, hash));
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
  float sum;
  CHECK(!sum_segments({{values.data(), 2, 1}, index, starts, nullptr}, &sum));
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

void refuses_bad_indices() {
  using Ints = std::vector<std::int32_t>;
  const float table[2] = {};
  const ConstRows rows{table, 2, 1};
  float out[2];
  for (std::int32_t bad : {-1, 2}) CHECK(throws([&] { gather_rows(rows, Ints{0, bad}, out); }));
  for (const Ints& starts : {Ints{}, Ints{-1, 1}, Ints{0, 2, 1}, Ints{0, 3}}) {
    CHECK(throws([&] { sum_segments({rows, Ints{0, 1}, starts, nullptr}, out); }));
  }
}

}  // namespace

void test_reduce() {
  for (std::size_t dim : {1, 3, 15, 16, 17, 64, 2049}) test_dim(dim);
  run_everywhere("non-finite values", finds_non_finite_values);
  run_everywhere("moderate values", bounds_moderate_values);
  run("reductions refuse bad indices", refuses_bad_indices);
}

}  // namespace zch::test
