#include "host/reduce.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <stdexcept>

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

void check_index(std::span<const std::int32_t> index, std::size_t rows) {
  if (!all_within(index, 0, rows)) throw std::invalid_argument("a row index is out of range");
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

void Segments::check() const {
  bool sorted = true;
  vectorized([&] {
    std::int32_t falls = 0;
    for (std::size_t s = 1; s < starts.size(); ++s) falls |= starts[s] < starts[s - 1];
    sorted = falls == 0;
  });
  if (starts.empty() || starts.front() < 0 || !sorted ||
      static_cast<std::size_t>(starts.back()) > index.size()) {
    throw std::invalid_argument("segment offsets are out of order or out of range");
  }
  check_index(index.subspan(starts.front(), starts.back() - starts.front()), rows.count);
}

bool all_finite(std::span<const float> values) { return all_below(values, kExponentBits); }

bool all_moderate(std::span<const float> values) {
  return all_below(values, std::bit_cast<std::uint32_t>(0x1p40f));
}

void gather_rows(ConstRows rows, std::span<const std::int32_t> index, float* out) {
  check_index(index, rows.count);
  for_rows_of(rows.dim, index.size(), rows.dim,
              [=](std::size_t begin, std::size_t end, std::size_t dim) {
                for (std::size_t i = begin; i < end; ++i) {
                  if (i + kRowsAhead < end)
                    prefetch_bytes(rows.data + index[i + kRowsAhead] * dim, 4 * dim);
                  copy_floats(out + i * dim, rows.data + index[i] * dim, dim);
                }
              });
}

bool sum_segments(const Segments& segments, float* out) {
  segments.check();
  std::atomic<bool> finite{true};
  for_rows_of(segments.rows.dim, segments.size(), segments.floats_each(),
              [=, &finite](std::size_t begin, std::size_t end, std::size_t dim) {
                std::uint32_t top = 0;
                for (std::size_t segment = begin; segment < end; ++segment) {
                  float* room = out + segment * dim;
                  const float* sum = segments.sum(segment, room, dim);
                  if (sum != room) copy_floats(room, sum, dim);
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
  Segments{rows, index, starts, nullptr}.check();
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
