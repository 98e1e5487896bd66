// Stateless row kernels. Each sum runs in one fixed order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace zch {

struct ConstRows {
  const float* data;
  std::size_t count;
  std::size_t dim;

  const float* operator[](std::size_t row) const { return data + row * dim; }
};

// Whether low <= value < end for all.
bool all_within(std::span<const std::int32_t> values, std::int32_t low, std::size_t end);
bool all_finite(std::span<const float> values);

// out[i] = rows[index[i]]. Throws std::invalid_argument on an index out of range.
void gather_rows(ConstRows rows, std::span<const std::int32_t> index, float* out);

// out[s] = the sum of weights[k] * rows[index[k]] for k in [starts[s], starts[s + 1]), left to
// right; zeros for an empty segment. `weights` may be null. This both pools bags and sums an
// ID's gradients. Returns whether every result is finite.
bool sum_segments(ConstRows rows, std::span<const std::int32_t> index,
                  std::span<const std::int32_t> starts, const float* weights, float* out);

// values[i] /= divisor.
void divide(std::span<float> values, float divisor);

// out[s] = the sum, in double, of the squares of the rows index[starts[s] .. starts[s + 1]).
void sum_squares(ConstRows rows, std::span<const std::int32_t> index,
                 std::span<const std::int32_t> starts, double* out);

}  // namespace zch
