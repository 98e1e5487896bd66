// On a GPU, a table's slots lie in *extents*: allocations that are added and freed, but never
// moved.
//
// The first 32 extents have 64 slots each, and from there on their size doubles after every 16.
// So growth copies no row and reserves at most a sixteenth more, and a slot's extent takes no
// search.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace zch {

// Beside its row, a slot has its ID, a byte that says if it is in use, and two cells of the map.
inline constexpr std::size_t kSlotIdBytes = 8 + 1, kCellsPerSlot = 2, kCellBytes = 4;
inline constexpr std::size_t kMapBytesPerSlot = kSlotIdBytes + kCellsPerSlot * kCellBytes;

// The slot's extent has 2^extent_shift(slot) slots.
inline int extent_shift(std::uint64_t slot) {
  return std::max(6, static_cast<int>(std::bit_width(slot)) - 5);
}

inline std::size_t extent_of(std::uint64_t slot) {
  const int shift = extent_shift(slot);
  return 16 * (shift - 6) + (slot >> shift);
}

// The slots of the fewest extents that hold so many.
inline std::size_t extent_capacity(std::uint64_t slots) {
  if (slots == 0) return 0;
  const int shift = extent_shift(slots - 1);
  return (((slots - 1) >> shift) + 1) << shift;
}

}  // namespace zch
