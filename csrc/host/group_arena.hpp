// The maps of a range of buckets, with all their groups in one array. From the heap they would lie
// on small pages, where nearly every probe misses the TLB, and leave holes as they grow.
//
// Group 0 stays empty. It is the home of every ID in a map with no groups, so that a search there
// takes the same path as any other.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "host/id_map.hpp"
#include "host/memory.hpp"

namespace zch {

// A bucket's groups. It is small because a search in a table that is not in cache fetches it first.
struct Extent {
  std::uint32_t first, count;
};

class GroupArena {
 public:
  explicit GroupArena(std::uint32_t buckets) : buckets_(buckets) {}

  // Until it is open, an arena holds no memory and has no maps.
  bool is_open() const { return end_ > 0; }
  void open() {
    if (is_open()) return;
    extents_.reserve(buckets_ + 1);
    groups_.reserve(1);
    end_ = 1;
  }

  // One past the last bucket is a map that stays empty. The view is good until `replace`.
  IdMap map(std::uint32_t bucket) const { return map(extents_[bucket]); }
  const Extent* extents() const { return extents_.data(); }
  const Group* groups() const { return groups_.data(); }

  // Gives the bucket a map of `count` groups, which fill(map) fills while the old one can still be
  // read. Throws std::bad_alloc and then changes no map's contents.
  template <class Fill>
  void replace(std::uint32_t bucket, std::uint32_t count, const Fill& fill) {
    // The second term pays for the pass over all buckets.
    if (retired_ > end_ / 8 + buckets_ / 3) compact();
    groups_.reserve(std::size_t{end_} + count);
    const Extent fresh{end_, count};
    std::fill_n(&groups_[end_], count, Group{});
    end_ += count;
    fill(map(fresh));
    retired_ += extents_[bucket].count;
    extents_[bucket] = fresh;
  }

  // Gives each bucket an empty map of count_of(bucket) groups, which is no more than it has, and
  // frees the rest.
  template <class CountOf>
  void reset(const CountOf& count_of) noexcept {
    end_ = 1, retired_ = 0;
    for (std::uint32_t b = 0; b < buckets_; ++b) {
      const std::uint32_t count = count_of(b);
      extents_[b] = {count > 0 ? end_ : 0, count};
      end_ += count;
    }
    groups_.shrink(end_);
    std::fill_n(groups_.data(), end_, Group{});
  }

  std::size_t group_bytes() const { return end_ * sizeof(Group); }

 private:
  IdMap map(Extent extent) const { return {groups_.data() + extent.first, extent.count}; }

  void compact() {
    std::vector<Extent*> used;
    for (std::uint32_t b = 0; b < buckets_; ++b) {
      if (extents_[b].count > 0) used.push_back(&extents_[b]);
    }
    std::ranges::sort(used, {}, &Extent::first);
    end_ = 1, retired_ = 0;
    for (Extent* extent : used) {
      std::memmove(&groups_[end_], &groups_[extent->first], extent->count * sizeof(Group));
      extent->first = end_;
      end_ += extent->count;
    }
  }

  PageArray<Extent> extents_;
  PageArray<Group> groups_;
  std::uint32_t buckets_, end_ = 0, retired_ = 0;
};

}  // namespace zch
