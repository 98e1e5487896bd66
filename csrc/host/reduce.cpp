#include "host/reduce.hpp"

#include <algorithm>
#include <atomic>
#include <bit>

#include "common/lanes.hpp"
#include "host/memory.hpp"
#include "host/threads.hpp"

namespace zch {
namespace {

constexpr std::uint32_t kExponentBits = 0x7f800000;

// All ones only if the value is infinite or NaN.
inline std::uint32_t exponent_of(float value) {
  return std::bit_cast<std::uint32_t>(value) & kExponentBits;
}

inline std::uint32_t top_exponent(const float* values, std::size_t size) {
  std::uint32_t top = 0;
  for (std::size_t i = 0; i < size; ++i) top = std::max(top, exponent_of(values[i]));
  return top;
}

// Lane by lane, as to fold the lanes after each short row would cost as much as the row.
inline void raise_exponents(std::uint32_t* __restrict tops, const float* row, std::size_t dim) {
  std::size_t j = 0;
  for (; j + kLanes <= dim; j += kLanes) {
#pragma GCC unroll 1
    for (std::size_t l = 0; l < kLanes; ++l) tops[l] = std::max(tops[l], exponent_of(row[j + l]));
  }
  if (j < dim) tops[0] = std::max(tops[0], top_exponent(row + j, dim - j));
}

// It reads four quarters side by side, as one core then gets twice as much from memory.
bool all_below(std::span<const float> values, std::uint32_t exponent) {
  const std::size_t quarter = values.size() / 4;
  std::atomic<bool> below{top_exponent(values.data() + 4 * quarter, values.size() % 4) < exponent};
  for_rows(quarter, 0, [&](std::size_t begin, std::size_t end) {
    const float* first = values.data();
    std::uint32_t top = 0;
    for (std::size_t i = begin, step = quarter; i < end; ++i) {
      for (std::size_t q = 0; q < 4; ++q) top = std::max(top, exponent_of(first[i + q * step]));
    }
    if (top >= exponent) below = false;
  });
  return below;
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

bool all_finite(std::span<const float> values) { return all_below(values, kExponentBits); }

bool all_moderate(std::span<const float> values) {
  return all_below(values, std::bit_cast<std::uint32_t>(0x1p40f));
}

void gather_rows(const Layout& layout, const float* const* rows, float* out) {
  const std::size_t size = layout.rows();
  layout.run(
      size, [=, &layout](std::size_t segment, std::size_t begin, std::size_t end, std::size_t dim) {
        float* to = out + layout.offset(segment, begin);
        for (std::size_t i = begin; i < end; ++i, to += dim) {
          if (i + kRowsAhead < size) prefetch_bytes(rows[i + kRowsAhead], 4 * dim);
          copy_floats(to, rows[i], dim);
        }
      });
}

bool sum_terms(const Layout& layout, const Terms& terms, float* out) {
  std::atomic<bool> finite{true};
  layout.run(terms.starts[layout.rows()] - terms.starts[0],
             [=, &layout, &finite](std::size_t segment, std::size_t begin, std::size_t end,
                                   std::size_t dim) {
               float* room = out + layout.offset(segment, begin);
               std::uint32_t tops[kLanes] = {};
               for (std::size_t i = begin; i < end; ++i, room += dim) {
                 const float* sum = terms.sum(i, room, dim);
                 if (sum != room) copy_floats(room, sum, dim);
                 raise_exponents(tops, sum, dim);
               }
               if (std::ranges::max(tops) == kExponentBits) finite = false;
             });
  return finite;
}

void divide(std::span<float> values, float divisor) {
  for_rows(values.size(), 1, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) values[i] /= divisor;
  });
}

}  // namespace zch
