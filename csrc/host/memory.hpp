// Zeroed arrays, aligned to cache lines. Small ones are on the heap, and mid-sized ones share huge
// pages (page_pool.hpp). A large one has its own, which are resident only where touched.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

namespace zch {

// What an array with so many bytes in use takes of the process. A quarter more covers its spare
// room and the holes that it left in shared pages as it grew. A large array instead has half a huge
// page unused, on average. It is a formula, so that no other store in the process moves a limit.
constexpr std::size_t resident_bytes(std::size_t used) {
  return used + std::min(used / 4, std::size_t{1} << 20);
}

class Pages {
 public:
  Pages() = default;
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  // Keeps the contents; the address may change. On Linux a large array moves without a copy, so
  // growth never doubles resident memory. Throws std::bad_alloc and then changes nothing.
  void reserve(std::size_t bytes) {
    if (bytes > size_) grow(bytes);
  }

  // Gives what lies past `bytes` back to the system. The address may change. If that takes a copy
  // for which there is no memory, nothing changes.
  void shrink(std::size_t bytes) noexcept;

  void* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  void grow(std::size_t bytes);

  char* data_ = nullptr;
  std::size_t size_ = 0;
};

template <class T>
class PageArray {
 public:
  void reserve(std::size_t count) { pages_.reserve(count * sizeof(T)); }
  void shrink(std::size_t count) noexcept { pages_.shrink(count * sizeof(T)); }
  std::size_t capacity() const { return pages_.size() / sizeof(T); }
  T* data() const { return static_cast<T*>(pages_.data()); }
  T& operator[](std::size_t index) const { return data()[index]; }

 private:
  Pages pages_;
};

// Batch-sized buffers are recycled, because faulting in fresh pages costs more than filling them.
std::unique_ptr<Pages> take_buffer(std::size_t bytes);
void return_buffer(std::unique_ptr<Pages> buffer) noexcept;

// Stops glibc from unmapping each large gRPC message. It affects the whole process, so it does
// nothing where the environment tunes the allocator.
void keep_freed_memory();

inline void prefetch_line(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // Or GCC drops the calls of a function that does nothing but prefetch.
}

inline void prefetch_bytes(const void* start, std::size_t bytes) {
  // The hardware prefetcher takes over on longer rows.
  constexpr std::size_t kMostBytes = 512, kLine = 64;
  for (std::size_t at = 0; at < bytes && at < kMostBytes; at += kLine) {
    prefetch_line(static_cast<const char*>(start) + at);
  }
}

}  // namespace zch
