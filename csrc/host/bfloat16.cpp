#include "host/bfloat16.hpp"

#include "common/rounding.hpp"
#include "host/threads.hpp"

namespace zch {

void to_bfloat16(std::span<const float> values, std::uint16_t* out) {
  for_rows(values.size(), 1, [&](std::size_t begin, std::size_t end) {
    const float* from = values.data();
    std::uint16_t* __restrict to = out;
    for (std::size_t i = begin; i < end; ++i) to[i] = to_bfloat16(from[i]);
  });
}

void from_bfloat16(std::span<const std::uint16_t> halves, float* out) {
  for_rows(halves.size(), 1, [&](std::size_t begin, std::size_t end) {
    const std::uint16_t* from = halves.data();
    float* __restrict to = out;
    for (std::size_t i = begin; i < end; ++i) to[i] = from_bfloat16(from[i]);
  });
}

}  // namespace zch
