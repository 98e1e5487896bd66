// Whole arrays to and from bfloat16, the upper half of a float32.
#pragma once

#include <cstdint>
#include <span>

namespace zch {

void to_bfloat16(std::span<const float> values, std::uint16_t* out);
void from_bfloat16(std::span<const std::uint16_t> halves, float* out);

}  // namespace zch
