#include "host/summary.hpp"

#include <algorithm>
#include <stdexcept>

namespace zch::summary {

using std::int64_t, std::size_t;

Totals decode(std::span<const int64_t> stored, size_t width, std::span<int64_t> out) {
  const size_t lines = out.size() / kWidth;
  Totals totals;
  if (stored.size() == (lines + 1) * width) {
    totals.start = totals.stop = {stored[0], stored[1]};
    stored = stored.subspan(width);
  }
  if (stored.size() != lines * width) throw std::invalid_argument("an array has the wrong size");
  if (std::ranges::min(totals.start) < 0) throw std::invalid_argument("an offset is negative");
  int64_t any = 0;
  for (size_t number = 0; number < lines; ++number) {
    const int64_t* from = &stored[number * width];
    int64_t* line = &out[number * kWidth];
    std::copy_n(from, kWhole, line);
    line[kWhole] = width > kWhole ? from[kWhole] : 0;
    for (size_t field = 0; field < kCounters; ++field) {
      if (from[field] < totals.stop[field]) throw std::invalid_argument("an offset falls");
      line[field] -= totals.stop[field];
      totals.stop[field] = from[field];
    }
    for (size_t field = kCounters; field < kChecksums; ++field) {
      if (line[field] < 0) throw std::invalid_argument("a counter is negative");
      totals.largest_counter = std::max(totals.largest_counter, line[field]);
    }
    totals.has_whole |= line[kWhole] != 0;
    for (size_t field = 0; field < kWidth; ++field) any |= line[field];
  }
  totals.has_any = any != 0;
  return totals;
}

Offsets encode(std::span<const int64_t> lines, size_t first, size_t share, Offsets ends,
               size_t width, int64_t* stored) {
  for (size_t number = 0; number < lines.size() / kWidth; ++number, stored += width) {
    if ((first + number) % share == 0) ends = {};
    std::copy_n(&lines[number * kWidth], width, stored);
    for (size_t field = 0; field < kCounters; ++field) stored[field] = ends[field] += stored[field];
  }
  return ends;
}

int64_t first_difference(std::span<const int64_t> a, const int64_t* b) {
  for (size_t at = 0; at + kWidth <= a.size(); at += kWidth) {
    int64_t differs = 0;
    for (size_t field = at; field < at + kCounters; ++field) differs |= a[field] ^ b[field];
    for (size_t field = at + kChecksums; field < at + kWhole; ++field)
      differs |= a[field] ^ b[field];
    if (differs) return static_cast<int64_t>(at / kWidth);
  }
  return -1;
}

}  // namespace zch::summary
