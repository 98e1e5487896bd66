#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace zch {

// Sets IEEE arithmetic (denormals kept, round to nearest) on this thread for a scope.
// `torch.set_flush_denormal` would otherwise change our results.
class IeeeFloatMode {
 public:
  IeeeFloatMode() : saved_(read()) { write(kIeee); }
  ~IeeeFloatMode() { write(saved_); }
  IeeeFloatMode(const IeeeFloatMode&) = delete;
  IeeeFloatMode& operator=(const IeeeFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kIeee = 0x1f80;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) {
    asm volatile("" ::: "memory");
    _mm_setcsr(static_cast<unsigned>(mode));
    asm volatile("" ::: "memory");
  }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kIeee = 0;
  static std::uint64_t read() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#else
#error "zch builds on x86-64 and AArch64"
#endif

  std::uint64_t saved_;
};

}  // namespace zch
