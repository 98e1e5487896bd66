// Initial vectors: a pure function of (table key, ID). docs/formats.md is the specification.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "common/hash.hpp"
#include "common/lanes.hpp"
#include "common/rounding.hpp"

namespace zch {

static_assert(std::endian::native == std::endian::little);

enum class Distribution { kZeros, kUniform, kNormal };

struct Initializer {
  Distribution distribution;
  std::uint64_t key;  // From the seed and the table's name.
  double shift;       // An element is shift + scale * draw, in float32.
  double scale;
  bool is_bfloat16 = false;  // Then the elements are rounded to it.

  void fill(Id id, float* row, std::size_t dim) const {
    if (distribution == Distribution::kZeros) {
      std::fill_n(row, dim, 0.0f);
      return;
    }
    const std::uint64_t stream = stream_of(id);
    for (std::size_t base = 0; base < dim; base += kLanes) {
      float elements[kLanes];
      draw(stream, base, elements);
      copy_floats(row + base, elements, std::min(kLanes, dim - base));
    }
  }

  std::uint64_t stream_of(Id id) const { return mix(mix_id(id) ^ key); }

  // The elements of a vector from an even `base` on. The distribution is not kZeros.
  template <std::size_t kCount>
  void draw(std::uint64_t stream, std::size_t base, float (&elements)[kCount]) const {
    draw_uniform(stream, base, elements);
    if (distribution == Distribution::kNormal) {
      for (float& element : elements) element = normal_quantile(element);
    }
    const auto shift32 = static_cast<float>(shift), scale32 = static_cast<float>(scale);
    for (float& element : elements) element = shift32 + scale32 * element;
    if (!is_bfloat16) return;
    for (float& element : elements) element = nearest_bfloat16(element);
  }

 private:
  // Odd multiples of 2^-23 in (-1, 1). Each 64-bit word gives two elements, low half first.
  template <std::size_t kCount>
  static void draw_uniform(std::uint64_t stream, std::size_t base, float (&draws)[kCount]) {
    std::uint64_t words[kCount / 2];
    ZCH_KEEP_LOOP
    for (std::size_t w = 0; w < kCount / 2; ++w) {
      words[w] = mix(stream + (base / 2 + w + 1) * 0x9e3779b97f4a7c15ULL);
    }
    std::int32_t halves[kCount];
    std::memcpy(halves, words, sizeof(words));
    for (std::size_t l = 0; l < kCount; ++l) {
      draws[l] = static_cast<float>((halves[l] >> 8) | 1) * 0x1p-23f;
    }
  }

  // ln(x) for a normal float, as e * ln 2 + 2 * atanh((m - 1) / (m + 1)). libm's differs by system.
  static float log(float x) {
    const auto bits = std::bit_cast<std::uint32_t>(x);
    const auto exponent = static_cast<float>(static_cast<std::int32_t>(bits >> 23) - 127);
    const auto mantissa = std::bit_cast<float>((bits & 0x007fffff) | 0x3f800000);
    const float s = (mantissa - 1.0f) / (mantissa + 1.0f);
    constexpr float kSeries[] = {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
    return exponent * 0.693147182f + s * horner(kSeries, s * s);
  }

  // sqrt(2) * erfinv(u), with the coefficients of M. Giles, "Approximating the erfinv function".
  static float normal_quantile(float u) {
    constexpr float kCentre[] = {2.81022636e-08f,  3.43273939e-07f, -3.5233877e-06f,
                                 -4.39150654e-06f, 0.00021858087f,  -0.00125372503f,
                                 -0.00417768164f,  0.246640727f,    1.50140941f};
    constexpr float kTail[] = {-0.000200214257f, 0.000100950558f, 0.00134934322f,
                               -0.00367342844f,  0.00573950773f,  -0.0076224613f,
                               0.00943887047f,   1.00167406f,     2.83297682f};
    const float w = -log((1.0f - u) * (1.0f + u));
    const float p = w < 5.0f ? horner(kCentre, w - 2.5f) : horner(kTail, std::sqrt(w) - 3.0f);
    return 1.41421354f * (p * u);
  }

  template <std::size_t kTerms>
  static float horner(const float (&coefficients)[kTerms], float x) {
    float value = coefficients[0];
    for (std::size_t i = 1; i < kTerms; ++i) value = value * x + coefficients[i];
    return value;
  }
};

}  // namespace zch
