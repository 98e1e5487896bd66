// NVRTC has no standard library. This is the little of it that csrc/common/ uses, and the compiler
// is given it under the name of each standard header.
#ifndef ZCH_CUDA_STD_HPP
#define ZCH_CUDA_STD_HPP

namespace std {

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
using uintptr_t = uint64_t;
using ::size_t;

using ::memcpy;

enum class endian { little, native = little };

template <class T>
struct numeric_limits;
template <>
struct numeric_limits<float> {
  static constexpr float max() { return 0x1.fffffep127f; }
};

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <class T>
void fill_n(T* first, size_t count, T value) {
  for (size_t i = 0; i < count; ++i) first[i] = value;
}

template <class To, class From>
To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline int bit_width(uint64_t value) { return 64 - __clzll(value); }

// Correctly rounded, whatever the compiler's options.
inline float sqrt(float x) { return __fsqrt_rn(x); }
inline double sqrt(double x) { return __dsqrt_rn(x); }

}  // namespace std

#endif
