// The memory of a SpillCache: entries of any size in a ring, which come at its head and go at its
// tail. Only the pages between the two are resident. The caller locks.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <new>

#include "host/page_pool.hpp"

namespace zch {

class RowRing {
 public:
  // A position only ever rises. A place names the same entry in 32 bits, and is never zero.
  using Position = std::uint64_t;
  using Place = std::uint32_t;
  static constexpr std::size_t kLargestEntry = 512 << 10;

  // A loop keeps a copy of this in its registers.
  struct Places {
    char* start;
    int shift;

    char* operator[](Place place) const { return start + (std::size_t{place - 1} << shift); }
  };

  // It can hold a quarter more than `bytes`.
  explicit RowRing(std::size_t bytes) {
    bytes = std::min<std::size_t>(bytes, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    page_ = bytes >= 64 * kHugePage ? kHugePage : 64 << 10;
    size_ = round_up(bytes + bytes / 4 + kLargestEntry, page_) + 2 * page_;
    shift_ = std::max<int>(4, std::bit_width(size_) - 32);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    mapping_ = mmap(nullptr, mapped_bytes(), PROT_READ | PROT_WRITE, flags, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    start_ = reinterpret_cast<char*>(round_up(reinterpret_cast<std::uintptr_t>(mapping_), page_));
#if defined(__linux__)
    madvise(start_, size_, page_ == kHugePage ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }
  RowRing(const RowRing&) = delete;
  ~RowRing() { munmap(mapping_, mapped_bytes()); }

  std::size_t entry_size(std::size_t bytes) const { return round_up(bytes, 1 << shift_); }
  Position head() const { return head_; }
  Position tail() const { return tail_; }
  std::size_t used() const { return head_ - tail_; }
  // What the partly used pages at its two ends may add, where that is worth counting.
  std::size_t overhead() const { return page_ == kHugePage ? 2 * page_ : 0; }
  // It leaves room to push one more, before that is popped.
  std::size_t capacity() const { return size_ - page_ - kLargestEntry; }

  Place place_of(Position position) const { return (position % size_ >> shift_) + 1; }
  Places places() const { return {start_, shift_}; }
  char* at(Place place) const { return places()[place]; }

  // An entry at the very end does not wrap, but lies beyond it.
  Place push(std::size_t size) { return place_of((head_ += size) - size); }

  void pop(std::size_t size) {
    for (Position page = tail_ / page_; page < (tail_ + size) / page_; ++page) {
      madvise(start_ + page * page_ % size_, page_, MADV_DONTNEED);
    }
    tail_ += size;
  }

 private:
  std::size_t mapped_bytes() const { return page_ + size_ + kLargestEntry; }

  void* mapping_;
  char* start_;
  std::size_t page_, size_;
  int shift_;
  Position head_ = 0, tail_ = 0;
};

}  // namespace zch
