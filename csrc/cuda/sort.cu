// One pass of a stable radix sort: count_digits, scan_lines, and move_by_digit.
#include "cuda/sort.hpp"

namespace zch::cuda {

struct Digit {
  Index shift, bits;

  int values() const { return 1 << bits; }
  int of(Index key) const { return key >> shift & (values() - 1); }
};

// A block per tile. `counts` has a line per value of the digit, and in it a column per tile.
ZCH_KERNEL count_digits(Entries entries, Digit digit, std::int32_t* counts) {
  __shared__ std::int32_t own[1 << kMostDigitBits];
  for (int d = threadIdx.x; d < digit.values(); d += kWarp) own[d] = 0;
  __syncwarp();
  for (Index e = entries.tile_begin() + threadIdx.x; e < entries.tile_end(); e += kWarp) {
    atomicAdd(&own[digit.of(entries.keys[e])], 1);
  }
  __syncwarp();
  for (int d = threadIdx.x; d < digit.values(); d += kWarp) {
    counts[Index{d} * gridDim.x + blockIdx.x] = own[d];
  }
}

// A block of one warp per line. Each count becomes the sum of those before it in its line.
ZCH_KERNEL scan_lines(std::int32_t* counts, Index columns, std::int32_t* totals) {
  std::int32_t *line = counts + blockIdx.x * columns, total = 0;
  for (Index first = 0; first < columns; first += kWarp) {
    const Index column = first + threadIdx.x;
    const std::int32_t before = scan_warp(column < columns ? line[column] : 0, total);
    if (column < columns) line[column] = before;
  }
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

// A block per tile.
ZCH_KERNEL move_by_digit(Entries entries, Digit digit, const std::int32_t* counts,
                         const std::int32_t* totals, Entries sorted) {
  __shared__ std::int32_t next[1 << kMostDigitBits];  // Where the tile's next such entry goes.
  std::int32_t total = 0;
  for (int first = 0; first < digit.values(); first += kWarp) {
    const int d = first + threadIdx.x;
    const std::int32_t lower_digits = scan_warp(d < digit.values() ? totals[d] : 0, total);
    if (d < digit.values()) next[d] = lower_digits + counts[Index{d} * gridDim.x + blockIdx.x];
  }
  __syncwarp();
  for (Index first = entries.tile_begin(); first < entries.tile_end(); first += kWarp) {
    const Index e = first + threadIdx.x;
    const bool has_one = e < entries.size;
    const Index key = has_one ? entries.keys[e] : 0;
    const int d = has_one ? digit.of(key) : -1;
    const unsigned alike = __match_any_sync(kAllLanes, d);
    const int place = __popc(alike & lower_lanes());
    if (has_one) {
      const Index to = next[d] + place;
      sorted.keys[to] = key, sorted.positions[to] = entries.positions[e];
    }
    __syncwarp();
    if (has_one && place == 0) next[d] += __popc(alike);
    __syncwarp();
  }
}

}  // namespace zch::cuda
