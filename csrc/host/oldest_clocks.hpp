// For each bucket, a lower bound on the last clocks of its records.
//
// The bounds are the leaves of a binary tree in which each node is the lesser of its children. So
// the root says when anything can next expire, and expiry visits only the buckets that are due.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace zch {

class OldestClocks {
 public:
  static constexpr std::int64_t kNever = INT64_MAX;  // The bound of an empty bucket.

  static std::size_t bytes_for(std::uint32_t buckets) { return 2 * buckets * sizeof(std::int64_t); }
  std::size_t bytes() const { return bytes_for(buckets()); }
  std::int64_t oldest() const { return nodes_.empty() ? kNever : nodes_[1]; }

  // Must come before `lower`.
  void reserve(std::uint32_t buckets) { nodes_.resize(2 * buckets, kNever); }

  void lower(std::uint32_t bucket, std::int64_t clock) {
    for (auto node = buckets() + bucket; node > 0 && nodes_[node] > clock; node /= 2) {
      nodes_[node] = clock;
    }
  }

  // Replaces each bound that is below `cutoff` with new_bound(bucket).
  template <class NewBound>
  void raise_below(std::int64_t cutoff, const NewBound& new_bound) {
    if (!nodes_.empty()) raise_below(1, cutoff, new_bound);
  }

  void clear() {
    raise_below(kNever, [](std::uint32_t) { return kNever; });
  }

 private:
  std::uint32_t buckets() const { return nodes_.size() / 2; }

  template <class NewBound>
  std::int64_t raise_below(std::uint32_t node, std::int64_t cutoff, const NewBound& new_bound) {
    if (nodes_[node] >= cutoff) return nodes_[node];
    if (node >= buckets()) return nodes_[node] = new_bound(node - buckets());
    const std::int64_t left = raise_below(2 * node, cutoff, new_bound);
    return nodes_[node] = std::min(left, raise_below(2 * node + 1, cutoff, new_bound));
  }

  std::vector<std::int64_t> nodes_;  // Node n has children 2n and 2n + 1. Node 0 is unused.
};

}  // namespace zch
