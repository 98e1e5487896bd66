#include "host/simd.hpp"

#include <atomic>
#include <stdexcept>

namespace zch {
namespace {

std::vector<Simd> supported_levels() {
  std::vector<Simd> levels{Simd::kPortable};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return levels;
  levels.push_back(Simd::kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    levels.push_back(Simd::kAvx512);
  }
#elif defined(__aarch64__)
  levels.push_back(Simd::kNeon);
#endif
  return levels;
}

std::string name_of(Simd level) {
  constexpr const char* kNames[] = {"portable", "neon", "avx2", "avx512"};
  return kNames[static_cast<int>(level)];
}

std::atomic<Simd> current_level{supported_levels().back()};

}  // namespace

Simd simd_level() { return current_level.load(std::memory_order_relaxed); }

std::string simd_name() { return name_of(simd_level()); }

std::vector<std::string> simd_names() {
  std::vector<std::string> names;
  for (Simd level : supported_levels()) names.push_back(name_of(level));
  return names;
}

void set_simd(const std::string& name) {
  for (Simd level : supported_levels()) {
    if (name_of(level) == name) return current_level.store(level);
  }
  throw std::invalid_argument("this CPU has no SIMD level of that name");
}

}  // namespace zch
