// Stateless row kernels. Each sum runs in one fixed order.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "host/memory.hpp"

namespace zch {

inline constexpr std::size_t kRowsAhead = 12;

struct ConstRows {
  const float* data;
  std::size_t count;
  std::size_t dim;

  const float* operator[](std::size_t row) const { return data + row * dim; }
};

// Segment s is the sum of weights[k] * rows[index[k]] for k in [starts[s], starts[s + 1]), left to
// right; zeros if it is empty. This both pools bags and sums an ID's gradients.
struct Segments {
  ConstRows rows;
  std::span<const std::int32_t> index, starts;
  const float* weights;  // Or null, for ones.

  // Throws std::invalid_argument if an offset or an index that is in use is out of range.
  void check() const;
  std::size_t size() const { return starts.size() - 1; }
  std::size_t floats_each() const {
    return rows.dim * (1 + (starts.back() - starts.front()) / starts.size());
  }

  // Returns `room`, or the row itself if that is the sum. It is fastest in ascending order.
  const float* sum(std::size_t segment, float* __restrict room, std::size_t dim) const {
    const std::size_t first = starts[segment], last = starts[segment + 1];
    if (first == last) std::fill_n(room, dim, 0.0f);
    for (std::size_t k = first; k < last; ++k) {
      if (k + kRowsAhead < std::size_t(starts.back())) {
        prefetch_bytes(rows.data + index[k + kRowsAhead] * dim, 4 * dim);
      }
      const float* __restrict row = rows.data + index[k] * dim;
      if (!weights && last - first == 1) return row;
      const float weight = weights ? weights[k] : 1.0f;
      if (k == first) {
        for (std::size_t j = 0; j < dim; ++j) room[j] = weight * row[j];
      } else {
        for (std::size_t j = 0; j < dim; ++j) room[j] += weight * row[j];
      }
    }
    return room;
  }
};

// Whether low <= value < end for all.
bool all_within(std::span<const std::int32_t> values, std::int32_t low, std::size_t end);
bool all_finite(std::span<const float> values);
// Whether all are below 2^40 in size. No sum of 2^31 products of two such values can overflow.
bool all_moderate(std::span<const float> values);

// out[i] = rows[index[i]]. Throws std::invalid_argument on an index out of range.
void gather_rows(ConstRows rows, std::span<const std::int32_t> index, float* out);

// Returns whether every sum is finite.
bool sum_segments(const Segments& segments, float* out);

// values[i] /= divisor.
void divide(std::span<float> values, float divisor);

// out[s] = the sum, in double, of the squares of the rows index[starts[s] .. starts[s + 1]).
void sum_squares(ConstRows rows, std::span<const std::int32_t> index,
                 std::span<const std::int32_t> starts, double* out);

}  // namespace zch
