#include "host/bfloat16.hpp"

#include <algorithm>
#include <bit>

#include "host/threads.hpp"

namespace zch {

void to_bfloat16(std::span<const float> values, std::uint16_t* out) {
  for_rows(values.size(), 1, [&](std::size_t begin, std::size_t end) {
    const float* from = values.data();
    std::uint16_t* __restrict to = out;
    for (std::size_t i = begin; i < end; ++i) {
      const auto bits = std::bit_cast<std::uint32_t>(from[i]);
      const std::uint32_t size = bits & 0x7fffffff, capped = std::min(size, 0x7f7f0000u);
      const std::uint32_t rounded = (capped + 0x7fff + (capped >> 16 & 1)) >> 16;
      to[i] = size > 0x7f800000 ? 0x7fc0 : rounded | (bits >> 16 & 0x8000);
    }
  });
}

void from_bfloat16(std::span<const std::uint16_t> halves, float* out) {
  for_rows(halves.size(), 1, [&](std::size_t begin, std::size_t end) {
    const std::uint16_t* from = halves.data();
    float* __restrict to = out;
    for (std::size_t i = begin; i < end; ++i) {
      to[i] = std::bit_cast<float>(std::uint32_t{from[i]} << 16);
    }
  });
}

}  // namespace zch
