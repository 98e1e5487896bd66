// Floats in fewer bits, against the definition: to nearest, ties to even, and never to infinity.
#include <cmath>

#include "common/rounding.hpp"
#include "harness.hpp"
#include "host/bfloat16.hpp"

namespace zch::test {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();

// Visits every finite half, the midpoint to the next, and the floats on both sides of that.
void rounds_to_nearest(std::uint16_t (*narrow)(float), float (*widen)(std::uint16_t),
                       std::uint16_t infinity) {
  for (const std::uint16_t sign : {0, 0x8000}) {
    const std::uint16_t last = sign + infinity - 1;
    for (std::uint16_t half = sign; half < last; ++half) {
      const float low = widen(half), high = widen(half + 1), middle = (double{low} + high) / 2;
      CHECK(std::abs(low) < std::abs(high) && narrow(low) == half);
      CHECK(narrow(middle) == half + half % 2);
      CHECK(narrow(std::nextafter(middle, low)) == half);
      CHECK(narrow(std::nextafter(middle, high)) == half + 1);
    }
    for (const float size : {std::abs(widen(last)), kLargest, INFINITY}) {
      CHECK(narrow(sign ? -size : size) == last);
    }
  }
  CHECK(std::isnan(widen(narrow(NAN))) && std::isinf(widen(infinity)));
}

void halves_have_their_values() {
  for (int half = 0; half < 0x7c00; ++half) {
    const int exponent = half >> 10, fraction = half % 1024;
    const float value = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
    CHECK(from_float16(half) == value && from_float16(half | 0x8000) == -value);
  }
  CHECK(from_bfloat16(0x3f80) == 1 && from_bfloat16(0xc0a0) == -5);
}

void int8_has_255_levels() {
  const float row[] = {1, -254, 3}, zeros[] = {0, 0};
  CHECK(int8_scale(row, 3) == 2 && int8_scale(zeros, 2) == 0);
  CHECK(to_int8(1, 2) == 0 && to_int8(3, 2) == 2 && to_int8(-5, 2) == -2 && to_int8(5.1f, 2) == 3);
  CHECK(to_int8(-254, 2) == -127 && to_int8(1000, 2) == 127);
  CHECK(to_int8(0, 0) == 0 && to_int8(NAN, 2) == 0);
  const float scale = int8_scale(&kLargest, 1);
  CHECK(to_int8(kLargest, scale) == 127 && std::isfinite(127 * scale));
}

std::uint64_t arrays_round_as_single_values_do() {
  Random random(1);
  std::vector<float> values(300001), widened(values);
  for (float& value : values) value = std::bit_cast<float>(std::uint32_t(random.next()));
  std::vector<std::uint16_t> halves(values.size());
  to_bfloat16(values, halves.data());
  from_bfloat16(halves, widened.data());
  for (std::size_t i = 0; i < values.size(); ++i) {
    CHECK(halves[i] == to_bfloat16(values[i]));
    CHECK(std::bit_cast<std::uint32_t>(widened[i]) == std::uint32_t{halves[i]} << 16);
  }
  return hash_of(halves);
}

}  // namespace

void test_rounding() {
  run("float16 rounds to nearest", [] { rounds_to_nearest(to_float16, from_float16, 0x7c00); });
  run("bfloat16 rounds to nearest", [] { rounds_to_nearest(to_bfloat16, from_bfloat16, 0x7f80); });
  run("halves have their values", halves_have_their_values);
  run("int8 has 255 levels", int8_has_255_levels);
  run_everywhere("bfloat16 arrays", arrays_round_as_single_values_do);
}

}  // namespace zch::test
