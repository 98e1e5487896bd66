// An array that lasts about as long as a call. It starts out uninitialized.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "host/memory.hpp"

namespace zch {

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t size) : size_(size) {
    if (size * sizeof(T) < kRecycledFrom) {
      small_ = std::make_unique_for_overwrite<T[]>(size);
      data_ = small_.get();
    } else {
      large_.reset(take_buffer(size * sizeof(T)).release());
      data_ = static_cast<T*>(large_->data());
    }
  }

  // The memory stays.
  void shorten(std::size_t size) { size_ = size; }

  T* data() const { return data_; }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  std::size_t size() const { return size_; }
  T& operator[](std::size_t index) const { return data_[index]; }
  std::span<T> span(std::size_t from, std::size_t to) const { return {data_ + from, data_ + to}; }

 private:
  // From this size, the allocator would map fresh pages for each call.
  static constexpr std::size_t kRecycledFrom = 1 << 17;

  struct Recycle {
    void operator()(Pages* pages) const { return_buffer(std::unique_ptr<Pages>(pages)); }
  };

  std::unique_ptr<T[]> small_;
  std::unique_ptr<Pages, Recycle> large_;
  T* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace zch
