#include "reduce.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <stdexcept>

#include "lanes.hpp"
#include "memory.hpp"
#include "threads.hpp"

namespace zch {
namespace {

constexpr std::size_t kLookAhead = 12;
constexpr std::uint32_t kExponentBits = 0x7f800000;

// The largest exponent field. It is all ones only if a value is infinite or NaN.
inline std::uint32_t top_exponent(const float* values, std::size_t size) {
  std::uint32_t top = 0;
  for (std::size_t i = 0; i < size; ++i) {
    top = std::max(top, std::bit_cast<std::uint32_t>(values[i]) & kExponentBits);
  }
  return top;
}

void check_index(std::span<const std::int32_t> index, std::size_t rows) {
  if (!all_within(index, 0, rows)) throw std::invalid_argument("a row index is out of range");
}

void check_segments(ConstRows rows, std::span<const std::int32_t> index,
                    std::span<const std::int32_t> starts) {
  check_index(index, rows.count);
  if (starts.empty() || starts.front() < 0 || !std::ranges::is_sorted(starts) ||
      static_cast<std::size_t>(starts.back()) > index.size()) {
    throw std::invalid_argument("segment offsets are out of order or out of range");
  }
}

inline void accumulate(float* __restrict sum, const float* __restrict row, std::size_t dim,
                       float weight, bool first) {
  if (first) {
    for (std::size_t j = 0; j < dim; ++j) sum[j] = weight * row[j];
  } else {
    for (std::size_t j = 0; j < dim; ++j) sum[j] += weight * row[j];
  }
}

}  // namespace

bool all_within(std::span<const std::int32_t> values, std::int32_t low, std::size_t end) {
  bool within = true;
  vectorized([&] {
    // Locals, as a captured variable might alias the values and would stop vectorization.
    std::int32_t least = low, most = low - 1;
    for (std::int32_t value : values) least = std::min(least, value), most = std::max(most, value);
    within = least == low && most < static_cast<std::int64_t>(end);
  });
  return within;
}

bool all_finite(std::span<const float> values) {
  std::atomic<bool> finite{true};
  for_rows(values.size(), 1, [&](std::size_t begin, std::size_t end) {
    if (top_exponent(values.data() + begin, end - begin) == kExponentBits) finite = false;
  });
  return finite;
}

void gather_rows(ConstRows rows, std::span<const std::int32_t> index, float* out) {
  check_index(index, rows.count);
  for_rows(index.size(), rows.dim, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kLookAhead < end) prefetch_bytes(rows[index[i + kLookAhead]], 4 * rows.dim);
      copy_floats(out + i * rows.dim, rows[index[i]], rows.dim);
    }
  });
}

bool sum_segments(ConstRows rows, std::span<const std::int32_t> index,
                  std::span<const std::int32_t> starts, const float* weights, float* out) {
  check_segments(rows, index, starts);
  const std::size_t segments = starts.size() - 1, dim = rows.dim;
  const std::size_t work_per_segment = dim * (1 + index.size() / (segments + 1));
  std::atomic<bool> finite{true};
  for_rows(segments, work_per_segment, [&](std::size_t begin, std::size_t end) {
    std::uint32_t top = 0;
    for (std::size_t segment = begin; segment < end; ++segment) {
      float* sum = out + segment * dim;
      const std::size_t first = starts[segment], last = starts[segment + 1];
      if (first == last) std::fill_n(sum, dim, 0.0f);
      for (std::size_t k = first; k < last; ++k) {
        if (k + kLookAhead < index.size()) prefetch_bytes(rows[index[k + kLookAhead]], 4 * dim);
        accumulate(sum, rows[index[k]], dim, weights ? weights[k] : 1.0f, k == first);
      }
      top = std::max(top, top_exponent(sum, dim));
    }
    if (top == kExponentBits) finite = false;
  });
  return finite;
}

void divide(std::span<float> values, float divisor) {
  for_rows(values.size(), 1, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) values[i] /= divisor;
  });
}

void sum_squares(ConstRows rows, std::span<const std::int32_t> index,
                 std::span<const std::int32_t> starts, double* out) {
  check_segments(rows, index, starts);
  const std::size_t segments = starts.size() - 1;
  for_rows(segments, rows.dim * (1 + index.size() / (segments + 1)),
           [&](std::size_t begin, std::size_t end) {
             for (std::size_t segment = begin; segment < end; ++segment) {
               double sum = 0;
               for (std::int32_t k = starts[segment]; k < starts[segment + 1]; ++k) {
                 sum += square_sum<double>(rows[index[k]], rows.dim);
               }
               out[segment] = sum;
             }
           });
}

}  // namespace zch
