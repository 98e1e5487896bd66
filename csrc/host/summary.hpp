// A table's summary has one line per bucket:
//
//   0      1         2 3 4      5 6 7 8 9    10
//   rows   pending   counters   checksums    whole
//
// A file stores end offsets in place of the two sizes, and only a delta's has the last field.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace zch::summary {

inline constexpr std::size_t kCounters = 2, kChecksums = 5, kWhole = 10, kWidth = 11;

using Offsets = std::array<std::int64_t, 2>;  // In rows, and in pending lines.

struct Totals {
  Offsets start{}, stop{};
  std::int64_t largest_counter = 0;
  bool has_whole = false, has_any = false;
};

// From stored lines of `width` fields. If `stored` has a line more than `out`, its first is the
// bucket before. Throws std::invalid_argument if an offset falls, or a counter is negative.
Totals decode(std::span<const std::int64_t> stored, std::size_t width, std::span<std::int64_t> out);

// To stored lines, for files of `share` buckets each. `lines` begin at line `first` of the first
// file, whose offsets have reached `ends`. Returns where those of the last file end.
Offsets encode(std::span<const std::int64_t> lines, std::size_t first, std::size_t share,
               Offsets ends, std::size_t width, std::int64_t* stored);

// The first line whose sizes or checksums differ, or -1.
std::int64_t first_difference(std::span<const std::int64_t> a, const std::int64_t* b);

}  // namespace zch::summary
