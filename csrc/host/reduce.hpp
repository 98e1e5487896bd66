// Stateless row kernels. Each sum runs in one fixed order.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "common/row_pointer.hpp"
#include "host/layout.hpp"
#include "host/memory.hpp"
#include "host/share.hpp"

namespace zch {

inline constexpr std::size_t kRowsAhead = 12;

inline void prefetch_row(RowPointer row, std::size_t dim) {
  const auto fetch = [](const void* start, std::size_t bytes) {
    prefetch_bytes(start, bytes);
    prefetch_line(static_cast<const char*>(start) + bytes - 1);  // It may begin within a line.
  };
  row.is_bfloat16() ? fetch(row.halves(), 2 * dim) : fetch(row.floats(), 4 * dim);
}

// Sum s adds weights[k] * rows[index[k]] for k in [starts[s], starts[s + 1]), left to right. It is
// zeros if there are none. This both pools a bag and sums an ID's gradients.
struct Terms {
  const RowPointer* rows;
  const std::int32_t *index, *starts;
  const float* weights;  // Or null, for ones.
  std::size_t size;      // Of `index`.
  float divisor = 1;     // Of each sum.

  // Term k, perhaps in `room`. It fetches later ones, so it is fastest in ascending order.
  const float* row(std::size_t k, float* room, std::size_t dim) const {
    if (k + 3 * kRowsAhead < size) prefetch_line(&rows[index[k + 3 * kRowsAhead]]);
    if (k + kRowsAhead < size) prefetch_row(rows[index[k + kRowsAhead]], dim);
    return rows[index[k]].as_floats(room, dim);
  }

  // Returns `room`, or the row itself if that is the sum.
  const float* sum(std::size_t s, float* room, std::size_t dim) const {
    const float* whole = undivided(s, room, dim);
    if (divisor == 1) return whole;
    const float by = divisor;
    if (whole == room) {
      for (std::size_t j = 0; j < dim; ++j) room[j] /= by;
    } else {
      for (std::size_t j = 0; j < dim; ++j) room[j] = whole[j] / by;
    }
    return room;
  }

  const float* undivided(std::size_t s, float* __restrict room, std::size_t dim) const {
    const std::size_t first = starts[s], last = starts[s + 1];
    if (last - first == 1 && !weights) return row(first, room, dim);
    if (first == last) std::fill_n(room, dim, 0.0f);
    alignas(64) float widened[kMaxDim];
    for (std::size_t k = first; k < last; ++k) {
      const float* __restrict term = row(k, widened, dim);
      const float weight = weights ? weights[k] : 1.0f;
      if (k == first) {
        for (std::size_t j = 0; j < dim; ++j) room[j] = weight * term[j];
      } else {
        for (std::size_t j = 0; j < dim; ++j) room[j] += weight * term[j];
      }
    }
    return room;
  }
};

// The largest exponent among some rows. It is kept lane by lane, as to fold the lanes after each
// short row would cost as much as the row.
class TopExponent {
 public:
  static constexpr std::uint32_t kInfinite = 0x7f800000;  // Of a NaN too.
  // No sum of 2^31 products of two values below this can overflow.
  static constexpr std::uint32_t kModerate = std::bit_cast<std::uint32_t>(0x1p40f);

  static std::uint32_t of(float value) { return std::bit_cast<std::uint32_t>(value) & kInfinite; }

  void add(const float* row, std::size_t dim) {
    std::size_t j = 0;
    for (; j + kLanes <= dim; j += kLanes) {
      // Not std::max: with its references, GCC takes one lane at a time.
#pragma GCC unroll 1
      for (std::size_t l = 0; l < kLanes; ++l) {
        const std::uint32_t top = tops_[l], exponent = of(row[j + l]);
        tops_[l] = exponent > top ? exponent : top;
      }
    }
    for (std::size_t l = 0; j + l < dim; ++l) tops_[l] = std::max(tops_[l], of(row[j + l]));
  }

  bool is_below(std::uint32_t exponent) const { return std::ranges::max(tops_) < exponent; }

 private:
  alignas(64) std::uint32_t tops_[kLanes] = {};
};

// Writes a sum for each row of the layout. Returns whether all are finite.
bool sum_terms(const Layout& layout, const Terms& terms, float* out, bool bypass_cache = false);
// Writes the rows end to end.
void gather_rows(const Layout& layout, const RowPointer* rows, float* out,
                 bool bypass_cache = false);

// Whether low <= value < end for all.
bool all_within(std::span<const std::int32_t> values, std::int32_t low, std::size_t end);
bool all_finite(std::span<const float> values);
// Whether all are below 2^40 in size.
bool all_moderate(std::span<const float> values);
// values[i] /= divisor.
void divide(std::span<float> values, float divisor);

}  // namespace zch
