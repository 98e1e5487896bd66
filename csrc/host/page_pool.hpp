// Huge pages that mid-sized arrays share. On small pages, nearly every access to one of many such
// arrays would miss the TLB. The price is that spare room and holes are resident: a fifth to a
// third more than the arrays use, about what a large array loses to its last huge page. Any thread
// may call these functions.
#pragma once

#include <cstddef>

namespace zch {

inline constexpr std::size_t kHugePage = std::size_t{2} << 20;
// Two cache lines, as CPUs fetch them in aligned pairs.
inline constexpr std::size_t kArrayUnit = 128;
// Smaller arrays are on the heap, where one that lives long does not hold on to a huge page.
inline constexpr std::size_t kPoolFrom = 16 << 10;
// From this size on, an array fills enough huge pages to have its own.
inline constexpr std::size_t kOwnPagesFrom = 2 * kHugePage;

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

// A new mapping of whole huge pages, zeroed. Throws std::bad_alloc.
char* map_huge_pages(std::size_t bytes);

// `bytes` is a multiple of kArrayUnit, below kOwnPagesFrom. The memory is not zeroed.
// Throws std::bad_alloc.
char* pool_allocate(std::size_t bytes);
// Each huge page that is then wholly free goes back to the system.
void pool_free(char* start, std::size_t bytes) noexcept;
// Gives the system the small pages that lie wholly within an array that is about to be freed. That
// splits their huge pages, so it is not for a hole that the next growing array will fill.
void discard_pages(char* start, std::size_t bytes) noexcept;

}  // namespace zch
