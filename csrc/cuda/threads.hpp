// How the kernels share their work among threads.
//
// A kernel's parameters are pointers, 64-bit integers, doubles, and structs of those three.
// zch/engine/cuda/structs.py has the same structs, and a test compares the two.
#pragma once

#include <cstdint>

#include "common/hash.hpp"

#define ZCH_KERNEL extern "C" __global__ void
// An array stays in registers only if every loop over it is unrolled.
#ifdef __CUDACC_RTC__
#define ZCH_UNROLL _Pragma("unroll")
#else
#define ZCH_UNROLL
#endif

namespace zch::cuda {

// Every size and offset. A table may have more than 2^32 floats.
using Index = std::int64_t;

inline constexpr int kWarp = 32, kBlock = 256;
inline constexpr unsigned kAllLanes = 0xffffffff;

inline Index thread_index() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }

// A row is the work of a *team*: 4, 8, 16 or 32 neighbours in one warp. They take four columns
// each at a time, so together they read and write consecutive memory.
struct Team {
  Team(Index thread, Index threads)
      : row(thread >> __popc(threads - 1)), member(thread & (threads - 1)), size(threads) {}

  int first_column() const { return 4 * member; }
  int stride() const { return 4 * size; }
  unsigned lanes() const { return kAllLanes >> (kWarp - size) << (threadIdx.x % kWarp - member); }

  Index row;
  int member, size;
};

// The last i below `count` whose start_of(i) is at most `at`. The starts ascend from 0.
template <class StartOf>
Index last_at_or_below(Index at, Index count, const StartOf& start_of) {
  Index low = 0;
  while (count > 1) {
    const Index half = count / 2;
    if (start_of(low + half) <= at) low += half;
    count -= half;
  }
  return low;
}

// For blocks of one warp. Returns the sum of `total` and the lower lanes' values, and adds all
// lanes' values to `total`.
template <class T>
T scan_warp(T value, T& total) {
  T sum = value;
  for (unsigned distance = 1; distance < kWarp; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, sum, distance);
    if (threadIdx.x >= distance) sum += lower;
  }
  const T before = total + sum - value;
  total += __shfl_sync(kAllLanes, sum, kWarp - 1);
  return before;
}

inline unsigned lower_lanes() { return (1u << threadIdx.x % kWarp) - 1; }

// Where an ID's search among `cells` begins. Anyone can invert `mix`, so without the process's
// secret, chosen IDs could share one probe chain. No result depends on it.
inline Index home_cell(Id id, Index secret, Index cells) {
  return __umul64hi(mix_id(id ^ secret), cells);
}

inline Index next_cell(Index cell, Index cells) { return cell + 1 == cells ? 0 : cell + 1; }

}  // namespace zch::cuda
