// A value for each bucket that has needed one. The other buckets cost two bytes each, and nothing
// until the first value is made.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace zch {

template <class T>
class PerBucket {
 public:
  explicit PerBucket(std::uint32_t buckets) : buckets_(buckets) {}

  std::uint32_t buckets() const { return buckets_; }
  std::span<const T> values() const { return values_; }
  // Without what the values themselves own.
  std::size_t bytes() const { return places_.size() * sizeof(Place) + values_.size() * sizeof(T); }
  std::size_t bytes_for(std::size_t values) const {
    return values == 0 ? 0 : buckets_ * sizeof(Place) + values * sizeof(T);
  }

  std::span<T> values() { return values_; }
  void clear() { *this = PerBucket(buckets_); }

  // Null if the bucket has none.
  const T* find(std::uint32_t bucket) const {
    return places_.empty() || places_[bucket] == 0 ? nullptr : &values_[places_[bucket] - 1];
  }

  // Makes the value if there is none, which may move the others.
  T& operator[](std::uint32_t bucket) {
    if (places_.empty()) places_.resize(buckets_);
    if (places_[bucket] == 0) {
      values_.emplace_back();
      places_[bucket] = values_.size();
    }
    return values_[places_[bucket] - 1];
  }

 private:
  using Place = std::uint16_t;  // One more than an index into `values_`, or 0.

  std::uint32_t buckets_;
  std::vector<Place> places_;
  std::vector<T> values_;
};

}  // namespace zch
