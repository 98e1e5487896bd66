// Where a row's weights are, and whether they are float32 or bfloat16.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/rounding.hpp"

namespace zch {

// Rows lie in memory that is typed as floats, so one in bfloat16 is padded to whole floats.
#ifdef __CUDACC_RTC__
using Half = std::uint16_t;
#else
using Half [[gnu::may_alias]] = std::uint16_t;
#endif

constexpr std::size_t words_of_row(std::size_t dim, bool is_bfloat16) {
  return is_bfloat16 ? (dim + 1) / 2 : dim;
}

// A batch has one for each ID, so the dtype goes in the address's lowest bit.
class RowPointer {
 public:
  RowPointer() = default;
  RowPointer(const void* row, bool is_bfloat16 = false)
      : bits_(reinterpret_cast<std::uintptr_t>(row) | is_bfloat16) {}

  explicit operator bool() const { return bits_ != 0; }
  bool is_bfloat16() const { return bits_ & 1; }
  const float* floats() const { return reinterpret_cast<const float*>(bits_); }
  const Half* halves() const { return reinterpret_cast<const Half*>(bits_ - 1); }

  // The row itself, or else `room`, with the row widened into it.
  const float* as_floats(float* __restrict room, std::size_t dim) const {
    if (!is_bfloat16()) return floats();
    const Half* __restrict from = halves();
    for (std::size_t j = 0; j < dim; ++j) room[j] = from_bfloat16(from[j]);
    return room;
  }

 private:
  std::uintptr_t bits_;
};

}  // namespace zch
