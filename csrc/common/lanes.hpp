// Loops over one row, in blocks of 16 floats whatever the width of the CPU's vectors.
#pragma once

#include <cstddef>
#include <cstring>

// GCC vectorizes a short loop only if it has not unrolled it first. A GPU needs it unrolled.
#ifdef __CUDACC_RTC__
#define ZCH_KEEP_LOOP
#else
#define ZCH_KEEP_LOOP _Pragma("GCC unroll 1")
#endif

namespace zch {

inline constexpr std::size_t kLanes = 16;

// Calls `kernel(dim)`. Inlined, it has a copy for each usual dim, whose loops are unrolled.
// With fewer instructions a row, more rows' cache misses are under way at once.
template <class Kernel>
inline void with_dim(std::size_t dim, const Kernel& kernel) {
  if (dim == 16) return kernel(16);
  if (dim == 32) return kernel(32);
  if (dim == 64) return kernel(64);
  if (dim == 128) return kernel(128);
  kernel(dim);
}

// Rows are too short to pay for a call to memcpy.
inline void copy_floats(float* __restrict to, const float* __restrict from, std::size_t size) {
  std::size_t j = 0;
  for (; j + kLanes <= size; j += kLanes) std::memcpy(to + j, from + j, sizeof(float) * kLanes);
  if (j < size) std::memcpy(to + j, from + j, sizeof(float) * (size - j));
}

// Element j goes to lane j mod 16; then the upper half of the lanes is folded onto the lower
// until one is left. This order is part of the documented formulas.
template <class Sum>
inline Sum square_sum(const float* values, std::size_t size) {
  Sum lanes[kLanes] = {};
  std::size_t j = 0;
  for (; j + kLanes <= size; j += kLanes) {
    ZCH_KEEP_LOOP
    for (std::size_t l = 0; l < kLanes; ++l) lanes[l] += Sum{values[j + l]} * values[j + l];
  }
  for (std::size_t l = 0; j + l < size; ++l) lanes[l] += Sum{values[j + l]} * values[j + l];
  for (std::size_t l = 0; l < 8; ++l) lanes[l] += lanes[l + 8];
  for (std::size_t l = 0; l < 4; ++l) lanes[l] += lanes[l + 4];
  return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

}  // namespace zch
