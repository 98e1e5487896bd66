// The IDs that left each bucket lately. Records carry their last step, so this is all that it
// takes to say what changed since a step. A bucket forgets its older half when it passes its bound.
#pragma once

#include <algorithm>
#include <new>
#include <vector>

#include "common/hash.hpp"
#include "host/per_bucket.hpp"

namespace zch {

class RemovalLog {
 public:
  explicit RemovalLog(std::uint32_t buckets) : buckets_(buckets) {}

  // `step` never decreases. `records` is the size of the bucket, which the bound follows.
  void note(std::uint32_t bucket, Id id, std::int64_t step, std::size_t records) noexcept {
    try {
      auto& [entries, forgotten] = buckets_[bucket];
      const std::size_t capacity = entries.capacity();
      if (const std::size_t most = kLeast + records / 4; entries.size() >= most) {
        const auto kept = entries.end() - most / 2;
        forgotten = (kept - 1)->step;
        entries.erase(entries.begin(), kept);
        if (entries.capacity() > 2 * most) entries.shrink_to_fit();
      } else if (entries.size() == entries.capacity()) {
        entries.reserve(std::min(most, 2 * entries.size() + 4));
      }
      entries.push_back({id, step});
      capacity_ += entries.capacity() - capacity;
    } catch (const std::bad_alloc&) {
      forget(step);  // A commit must not fail.
    }
  }

  // Frees the log. `step` is at least that of its last entry.
  void forget(std::int64_t step) noexcept {
    buckets_.clear();
    capacity_ = 0, all_forgotten_ = step;
  }

  // Whether `since` would list all that left the bucket after `step`.
  bool reaches(std::uint32_t bucket, std::int64_t step) const {
    const Bucket* log = buckets_.find(bucket);
    return step >= all_forgotten_ && (!log || step >= log->forgotten);
  }

  // Calls visit(id) for each removal after `step`. An ID may repeat, and may be back.
  template <class Visit>
  void since(std::uint32_t bucket, std::int64_t step, const Visit& visit) const {
    const Bucket* log = buckets_.find(bucket);
    if (!log) return;
    const auto& entries = log->entries;
    for (auto at = entries.rbegin(); at != entries.rend() && at->step > step; ++at) visit(at->id);
  }

  std::size_t bytes() const { return buckets_.bytes() + capacity_ * sizeof(Entry); }

 private:
  static constexpr std::size_t kLeast = 64;

  struct Entry {
    Id id;
    std::int64_t step;
  };
  struct Bucket {
    std::vector<Entry> entries;
    std::int64_t forgotten = 0;  // The last step of which an entry was dropped.
  };

  PerBucket<Bucket> buckets_;
  std::size_t capacity_ = 0;  // Of all buckets' entries.
  std::int64_t all_forgotten_ = 0;
};

}  // namespace zch
