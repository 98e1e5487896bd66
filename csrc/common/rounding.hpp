// Floats in fewer bits: bfloat16 for tables and the wire, and all three for replicas. The manual
// has the formulas. None rounds up to infinity, and NaN stays NaN. All but `Dither` round to
// nearest, ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "common/hash.hpp"

namespace zch {

inline constexpr std::uint32_t kSignBit = 0x80000000, kInfinityBits = 0x7f800000;

inline std::uint32_t size_bits(float value) {
  return std::bit_cast<std::uint32_t>(value) & ~kSignBit;
}

inline std::uint16_t sign_of_half(float value) {
  return (std::bit_cast<std::uint32_t>(value) & kSignBit) >> 16;
}

inline std::uint16_t to_bfloat16(float value) {
  const std::uint32_t size = size_bits(value), capped = std::min(size, 0x7f7f0000u);
  const std::uint32_t rounded = (capped + 0x7fff + (capped >> 16 & 1)) >> 16;
  return size > kInfinityBits ? 0x7fc0 : rounded | sign_of_half(value);
}

inline float from_bfloat16(std::uint16_t half) {
  return std::bit_cast<float>(std::uint32_t{half} << 16);
}

inline float nearest_bfloat16(float value) { return from_bfloat16(to_bfloat16(value)); }

// Stochastic rounding of one row at one step. A value goes up with the probability that makes the
// mean exact, so an update far below the last bit is not lost.
class Dither {
 public:
  static std::uint64_t step_key(std::uint64_t table_key, std::uint64_t step) {
    return mix(table_key + mix(step));
  }

  Dither(std::uint64_t step_key, Id id) : word_(mix(mix_id(id) ^ step_key)) {}

  std::uint64_t word() const { return word_; }

  // Multiply-add-shift: each column's 16 bits are uniform, and independent of any other column's.
  std::uint16_t to_bfloat16(float value, std::uint32_t column) const {
    const std::uint32_t noise = (std::uint32_t(word_) + std::uint32_t(word_ >> 32) * column) >> 16;
    const std::uint32_t size = size_bits(value), capped = std::min(size, 0x7f7f0000u);
    const std::uint32_t sign = std::bit_cast<std::uint32_t>(value) & kSignBit;
    // A mask, and one shift at the end, make the fewest vector instructions.
    const std::uint32_t is_nan = std::int32_t(kInfinityBits - size) >> 31;
    return ((((capped + noise) | sign) & ~is_nan) | (is_nan & 0x7fc00000)) >> 16;
  }

 private:
  std::uint64_t word_;
};

inline std::uint16_t to_float16(float value) {
  constexpr std::uint32_t kRebias = (127 - 15) << 23;
  if (size_bits(value) > kInfinityBits) {  // A NaN keeps the top of its payload, as in NumPy.
    return 0x7c00 | std::max((size_bits(value) & 0x7fffff) >> 13, 1u) | sign_of_half(value);
  }
  const std::uint32_t size = std::min(size_bits(value), size_bits(65504.0f));
  // The last bit of a float32 near 0.5 is worth that of a denormal float16.
  const std::uint32_t denormal = size_bits(std::bit_cast<float>(size) + 0.5f) - size_bits(0.5f);
  const std::uint32_t normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  return (size < size_bits(0x1p-14f) ? denormal : normal) | sign_of_half(value);
}

inline float from_float16(std::uint16_t half) {
  const std::uint32_t size = half & 0x7fff, sign = std::uint32_t{half} >> 15 << 31;
  const std::uint32_t denormal = size_bits(static_cast<float>(std::int32_t(size)) * 0x1p-24f);
  const std::uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 255 - 31 : 127 - 15) << 23);
  return std::bit_cast<float>((size < 0x400 ? denormal : normal) | sign);
}

// What one level of an int8 row is worth.
inline float int8_scale(const float* row, std::size_t dim) {
  // The largest that still gives a finite value at level 127.
  const float most = std::bit_cast<float>(size_bits(std::numeric_limits<float>::max() / 127) - 1);
  std::uint32_t peak = 0;
  for (std::size_t j = 0; j < dim; ++j) peak = std::max(peak, size_bits(row[j]));
  const float scale = std::bit_cast<float>(peak) / 127;
  return scale > most ? most : scale;
}

inline std::int8_t to_int8(float value, float scale) {
  constexpr float kWhole = 0x1.8p23f;  // A sum of this size has no bits for a fraction.
  const float level = value / (scale > 0 ? scale : 1.0f);
  if (level != level) return 0;
  return static_cast<std::int8_t>(std::clamp(level, -127.0f, 127.0f) + kWhole - kWhole);
}

}  // namespace zch
