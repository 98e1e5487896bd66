#include "host/reduce.hpp"

#include <algorithm>
#include <atomic>
#include <bit>

#include "common/lanes.hpp"
#include "host/memory.hpp"
#include "host/row_writer.hpp"
#include "host/share.hpp"
#include "host/threads.hpp"

namespace zch {
namespace {

// It reads four quarters side by side, as one core then gets twice as much from memory.
bool all_below(std::span<const float> values, std::uint32_t exponent) {
  const std::size_t quarter = values.size() / 4;
  const auto is_small = [=](float value) { return TopExponent::of(value) < exponent; };
  std::atomic<bool> below{std::ranges::all_of(values.subspan(4 * quarter), is_small)};
  for_rows(quarter, 0, [&](std::size_t begin, std::size_t end) {
    const float* first = values.data();
    std::uint32_t top = 0;
    for (std::size_t i = begin, step = quarter; i < end; ++i) {
      for (std::size_t q = 0; q < 4; ++q) top = std::max(top, TopExponent::of(first[i + q * step]));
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

bool all_finite(std::span<const float> values) { return all_below(values, TopExponent::kInfinite); }

bool all_moderate(std::span<const float> values) {
  return all_below(values, TopExponent::kModerate);
}

void gather_rows(const Layout& layout, const RowPointer* rows, float* out, bool bypass_cache) {
  const std::size_t size = layout.rows();
  layout.run(
      size, [=, &layout](std::size_t segment, std::size_t begin, std::size_t end, std::size_t dim) {
        const RowWriter writer(bypass_cache);
        float* to = out + layout.offset(segment, begin);
        for (std::size_t i = begin; i < end; ++i, to += dim) {
          if (i + kRowsAhead < size) prefetch_row(rows[i + kRowsAhead], dim);
          if (const float* row = rows[i].as_floats(to, dim); row != to) writer.copy(to, row, dim);
        }
      });
}

bool sum_terms(const Layout& layout, const Terms& terms, float* out, bool bypass_cache) {
  std::atomic<bool> finite{true};
  const auto kernel = [=, &layout, &finite](std::size_t segment, std::size_t begin, std::size_t end,
                                            std::size_t dim) {
    const RowWriter writer(bypass_cache);
    float* to = out + layout.offset(segment, begin);
    alignas(64) float room[kMaxDim];
    TopExponent top;
    for (std::size_t i = begin; i < end; ++i, to += dim) {
      const float* sum = terms.sum(i, room, dim);
      top.add(sum, dim);
      writer.copy(to, sum, dim);
    }
    if (!top.is_below(TopExponent::kInfinite)) finite = false;
  };
  layout.run(terms.starts[layout.rows()] - terms.starts[0], kernel);
  return finite;
}

void divide(std::span<float> values, float divisor) {
  for_rows(values.size(), 1, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) values[i] /= divisor;
  });
}

}  // namespace zch
