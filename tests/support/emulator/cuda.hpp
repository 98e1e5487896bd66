// What CUDA gives a kernel, for g++. The source of csrc/cuda/ compiles against this unchanged.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <vector>

#define __global__
#define __launch_bounds__(...)
// A block has its OS thread to itself until it ends.
#define __shared__ static thread_local

struct Dim3 {
  unsigned x;
};
extern thread_local constinit Dim3 threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) float4 {
  float x, y, z, w;
};

namespace emulator {

void sync_block();
// Waits for all of `lanes`, and returns what each lane offered. Only if it `orders_memory` does the
// race detector take it for a barrier, as CUDA promises no more.
const std::uint64_t* meet(unsigned lanes, std::uint64_t offer, bool orders_memory = false);
[[noreturn]] void fail(const char* what);

inline unsigned lane() { return threadIdx.x % 32; }

template <class T>
std::uint64_t bits_of(T value) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  return bits;
}

template <class T>
T shuffle(unsigned lanes, T value, unsigned source) {
  if (!(lanes >> source & 1)) fail("a shuffle reads a lane outside its mask");
  std::memcpy(&value, &meet(lanes, bits_of(value))[source], sizeof value);
  return value;
}

// The lanes that offered `wanted`.
inline unsigned lanes_with(unsigned lanes, std::uint64_t offer, std::uint64_t wanted) {
  const std::uint64_t* offers = meet(lanes, offer);
  unsigned found = 0;
  for (unsigned l = 0; l < 32; ++l) found |= unsigned((lanes >> l & 1) && offers[l] == wanted) << l;
  return found;
}

struct Kernel {
  const char* name;
  void (*run_thread)(void** parameters);
};
std::vector<Kernel>& kernels();

// As the driver does, it copies each parameter by the size that the kernel declares.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** addresses) {
  std::tuple<Parameters...> values;
  std::apply([&](auto&... value) { (std::memcpy(&value, *addresses++, sizeof value), ...); },
             values);
  std::apply(kernel, values);
}

}  // namespace emulator

#define EMULATE(kernel)                                                            \
  static const bool has_##kernel =                                                 \
      (emulator::kernels().push_back(                                              \
           {#kernel, [](void** all) { emulator::call(zch::cuda::kernel, all); }}), \
       true);

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(unsigned lanes = ~0u) { emulator::meet(lanes, 0, true); }

template <class T>
T __shfl_sync(unsigned lanes, T value, unsigned source) {
  return emulator::shuffle(lanes, value, source);
}

template <class T>
T __shfl_up_sync(unsigned lanes, T value, unsigned distance) {
  const unsigned own = emulator::lane();
  return emulator::shuffle(lanes, value, own >= distance ? own - distance : own);
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, unsigned distance) {
  return emulator::shuffle(lanes, value, emulator::lane() ^ distance);
}

inline unsigned __ballot_sync(unsigned lanes, bool yes) {
  return emulator::lanes_with(lanes, yes, 1);
}

inline unsigned __match_any_sync(unsigned lanes, int value) {
  return emulator::lanes_with(lanes, unsigned(value), unsigned(value));
}

inline int __popc(unsigned value) { return std::popcount(value); }

inline std::uint64_t __umul64hi(std::uint64_t a, std::uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline void __stwb(float4* to, float4 value) { *to = value; }

// CUDA's atomics are relaxed: they order no other access.
template <class T>
T atomicAdd(T* at, T value) {
  return __atomic_fetch_add(at, value, __ATOMIC_RELAXED);
}

inline int atomicOr(int* at, int value) { return __atomic_fetch_or(at, value, __ATOMIC_RELAXED); }

inline int atomicCAS(int* at, int expected, int value) {
  __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

inline int atomicMin(int* at, int value) {
  int old = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (value < old &&
         !__atomic_compare_exchange_n(at, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
}
