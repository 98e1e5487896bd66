// Run-time choice of instruction set. A kernel is written once, as plain loops; `vectorized`
// inlines it into one copy per level. The build forbids contraction and reassociation, so every
// copy gives the same bits.
#pragma once

#include <string>
#include <vector>

namespace zch {

enum class Simd { kPortable, kNeon, kAvx2, kAvx512 };

Simd simd_level();
std::string simd_name();
// The levels that this CPU has, best last.
std::vector<std::string> simd_names();
// Throws std::invalid_argument for a level that this CPU lacks.
void set_simd(const std::string& name);

namespace detail {

template <class Kernel>
[[gnu::flatten]] void run_baseline(const Kernel& kernel) {
  kernel();
}

#if defined(__x86_64__)
template <class Kernel>
[[gnu::target("avx2,bmi,bmi2"), gnu::flatten]] void run_avx2(const Kernel& kernel) {
  kernel();
}

template <class Kernel>
[[gnu::target("avx512f,avx512dq,avx512bw,avx512vl,bmi,bmi2"), gnu::flatten]] void run_avx512(
    const Kernel& kernel) {
  kernel();
}
#endif

}  // namespace detail

template <class Kernel>
void vectorized(const Kernel& kernel) {
#if defined(__x86_64__)
  if (simd_level() == Simd::kAvx512) return detail::run_avx512(kernel);
  if (simd_level() == Simd::kAvx2) return detail::run_avx2(kernel);
#endif
  detail::run_baseline(kernel);
}

}  // namespace zch
