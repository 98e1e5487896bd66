// The IDs that left each bucket lately. Records carry their last step, so this is all that it
// takes to say what changed since a step. A bucket forgets its older half when it passes its bound.
#pragma once

#include <algorithm>
#include <new>
#include <vector>

#include "common/hash.hpp"

namespace zch {

class RemovalLog {
 public:
  explicit RemovalLog(std::uint32_t buckets) : bucket_count_(buckets) {}

  // `step` never decreases. `records` is the size of the bucket, which the bound follows.
  void note(std::uint32_t bucket, Id id, std::int64_t step, std::size_t records) noexcept {
    try {
      buckets_.resize(bucket_count_);
      auto& [entries, forgotten] = buckets_[bucket];
      if (const std::size_t most = kLeast + records / 4; entries.size() >= most) {
        const auto kept = entries.end() - most / 2;
        forgotten = (kept - 1)->step;
        entries.erase(entries.begin(), kept);
        if (entries.capacity() > 2 * most) entries.shrink_to_fit();
      } else if (entries.size() == entries.capacity()) {
        entries.reserve(std::min(most, 2 * entries.size() + 4));
      }
      entries.push_back({id, step});
    } catch (const std::bad_alloc&) {
      all_forgotten_ = step;  // A commit must not fail.
    }
  }

  // Whether `since` would list all that left the bucket after `step`.
  bool reaches(std::uint32_t bucket, std::int64_t step) const {
    return step >= all_forgotten_ && (buckets_.empty() || step >= buckets_[bucket].forgotten);
  }

  // Calls visit(id) for each removal after `step`. An ID may repeat, and may be back.
  template <class Visit>
  void since(std::uint32_t bucket, std::int64_t step, const Visit& visit) const {
    if (buckets_.empty()) return;
    const auto& entries = buckets_[bucket].entries;
    for (auto at = entries.rbegin(); at != entries.rend() && at->step > step; ++at) visit(at->id);
  }

  std::size_t bytes() const {
    std::size_t total = 0;
    for (const Bucket& bucket : buckets_) total += bucket.entries.capacity() * sizeof(Entry);
    return total;
  }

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

  std::uint32_t bucket_count_;
  std::vector<Bucket> buckets_;  // Empty until the first removal.
  std::int64_t all_forgotten_ = 0;
};

}  // namespace zch
