#include "host/batch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "host/threads.hpp"

namespace zch {
namespace {

constexpr std::size_t kIdsPerPart = 8192, kMostParts = 8;
// A run of so many entries has a hash table that fits the first-level cache.
constexpr std::int32_t kRun = 256;

using PerBucket = std::array<std::int32_t, kBuckets + 1>;

// An entry is a position's place in the order by bucket, then position.
struct Scratch {
  std::vector<std::uint16_t> buckets;   // Per position.
  std::vector<std::int32_t> positions;  // Per entry.
  std::vector<std::int32_t> ranks;  // Per entry: where its ID is in the output, before `close_up`.
};

// Sorts by bucket first, so that the hash tables stay small. Each phase has a part per thread: a
// range of positions or of buckets. No result depends on their number.
class Deduplication {
 public:
  Deduplication(std::span<const Id> ids, const Distinct& out, Scratch& scratch)
      : ids_(ids),
        out_(out),
        buckets_(scratch.buckets.data()),
        positions_(scratch.positions.data()),
        ranks_(scratch.ranks.data()),
        parts_(std::clamp<std::size_t>(ids.size() / kIdsPerPart, 1,
                                       std::min<std::size_t>(thread_count(), kMostParts))) {}

  std::size_t run() {
    each_part(&Deduplication::count);
    std::int32_t end = 0;
    for (std::uint32_t bucket = 0; bucket <= kBuckets; ++bucket) {
      first_entry_[bucket] = end;
      for (std::size_t part = 0; part < parts_; ++part) {
        end += std::exchange(next_[part][bucket], end);
      }
    }
    make_cells();
    each_part(&Deduplication::sort);
    each_part(&Deduplication::collect);
    const std::int32_t distinct = close_up();
    each_part(&Deduplication::invert);
    return distinct;
  }

 private:
  void each_part(void (Deduplication::*phase)(std::size_t)) {
    parallel_for(parts_, 1, [&](std::size_t begin, std::size_t end) {
      while (begin < end) (this->*phase)(begin++);
    });
  }

  std::int32_t first_position(std::size_t part) const { return ids_.size() * part / parts_; }
  std::uint32_t first_bucket(std::size_t part) const { return kBuckets * part / parts_; }

  // Sparse while it fits the cache, as a collision costs a mispredicted branch.
  static std::size_t cells_for(std::size_t entries) {
    return std::bit_ceil(std::max(16 * std::min<std::size_t>(entries, 2 * kRun), 2 * entries));
  }

  // Here, as the threads' phases must not throw.
  void make_cells() {
    for (std::size_t part = 0; part < parts_; ++part) {
      std::int32_t longest = std::min<std::size_t>(kRun, ids_.size());
      for (std::uint32_t b = first_bucket(part), last = first_bucket(part + 1); b < last; ++b) {
        longest = std::max(longest, first_entry_[b + 1] - first_entry_[b]);
      }
      cells_[part].assign(cells_for(longest), -1);
    }
  }

  void count(std::size_t part) {
    const std::int32_t begin = first_position(part), end = first_position(part + 1);
    const Id* ids = ids_.data();
    std::uint16_t* buckets = buckets_;
    PerBucket& counts = next_[part] = {};
    for (std::int32_t i = begin; i < end; ++i) ++counts[buckets[i] = mix_id(ids[i]) % kBuckets];
  }

  // Until `invert`, the inverse says where each position's entry is.
  void sort(std::size_t part) {
    const std::uint16_t* buckets = buckets_;
    std::int32_t *positions = positions_, *entries = out_.inverse;
    for (std::int32_t i = first_position(part), end = first_position(part + 1); i < end; ++i) {
      positions[entries[i] = next_[part][buckets[i]]++] = i;
    }
  }

  // A part writes its IDs from where its entries begin, as it cannot know the earlier parts' sum.
  void collect(std::size_t part) {
    std::uint32_t bucket = first_bucket(part);
    std::int32_t distinct = first_entry_[bucket];
    for (const std::uint32_t last = first_bucket(part + 1); bucket < last;) {
      const std::int32_t begin = first_entry_[bucket];
      while (++bucket < last && first_entry_[bucket + 1] - begin <= kRun) {
      }
      const std::size_t size = cells_for(first_entry_[bucket] - begin);
      distinct = collect_run(begin, first_entry_[bucket], distinct, {cells_[part].data(), size});
    }
    part_end_[part] = distinct;
  }

  // What earlier runs left in the cells is below `first`, and counts as free.
  std::int32_t collect_run(std::int32_t begin, std::int32_t end, std::int32_t first,
                           std::span<std::int32_t> cells) const {
    const Distinct out = out_;
    const ProbeHash probe = ProbeHash::of_process();
    const Id* ids = ids_.data();
    const std::int32_t* positions = positions_;
    std::int32_t* ranks = ranks_;
    std::int32_t distinct = first;
    // The run's IDs first, in the room for its output, so that no probe waits for one.
    Id* gathered = out.ids + first;
    for (std::int32_t e = begin; e < end; ++e) gathered[e - begin] = ids[positions[e]];
    for (std::int32_t e = begin; e < end; ++e) {
      const Id id = gathered[e - begin];
      std::size_t at = (probe(id) >> 32) & (cells.size() - 1);
      while (cells[at] >= first && out.ids[cells[at]] != id) at = (at + 1) & (cells.size() - 1);
      if (cells[at] < first) {
        out.ids[distinct] = id;
        out.counts[distinct] = 1;
        ranks[e] = cells[at] = distinct++;
      } else {
        ++out.counts[ranks[e] = cells[at]];
      }
    }
    for (std::int32_t k = first, total = begin; k < distinct; ++k) {
      out.starts[k] = total += out.counts[k];
    }
    for (std::int32_t e = end; e-- > begin;) {
      out.positions[--out.starts[ranks[e]]] = positions[e];
    }
    return distinct;
  }

  std::int32_t close_up() {
    std::int32_t distinct = 0;
    for (std::size_t part = 0; part < parts_; ++part) {
      const std::uint32_t first = first_bucket(part), last = first_bucket(part + 1);
      const std::int32_t begin = first_entry_[first], end = part_end_[part], gap = begin - distinct;
      for (std::uint32_t bucket = first; bucket < last; ++bucket) {
        const std::int32_t entry = first_entry_[bucket];
        out_.bucket_starts[bucket] = (entry < first_entry_[last] ? ranks_[entry] : end) - gap;
        gaps_[bucket] = gap;
      }
      if (gap > 0) {
        std::copy(out_.ids + begin, out_.ids + end, out_.ids + distinct);
        std::copy(out_.counts + begin, out_.counts + end, out_.counts + distinct);
        std::copy(out_.starts + begin, out_.starts + end, out_.starts + distinct);
      }
      distinct += end - begin;
    }
    out_.starts[distinct] = ids_.size();
    return out_.bucket_starts[kBuckets] = distinct;
  }

  void invert(std::size_t part) {
    std::int32_t* inverse = out_.inverse;
    for (std::int32_t i = first_position(part), end = first_position(part + 1); i < end; ++i) {
      inverse[i] = ranks_[inverse[i]] - gaps_[buckets_[i]];
    }
  }

  const std::span<const Id> ids_;
  const Distinct out_;
  std::uint16_t* const buckets_;
  std::int32_t* const positions_;
  std::int32_t* const ranks_;
  const std::size_t parts_;
  PerBucket next_[kMostParts], first_entry_, gaps_;
  std::int32_t part_end_[kMostParts];
  std::vector<std::int32_t> cells_[kMostParts];  // Open addressing, of indices into the output.
};

}  // namespace

std::size_t deduplicate(std::span<const Id> ids, const Distinct& out) {
  constexpr std::size_t kMostKeptIds = 1 << 21;
  thread_local Scratch kept;
  Scratch temporary;
  Scratch& scratch = ids.size() <= kMostKeptIds ? kept : temporary;
  if (scratch.ranks.size() < ids.size()) {
    scratch.buckets.resize(ids.size());
    scratch.positions.resize(ids.size());
    scratch.ranks.resize(ids.size());
  }
  return Deduplication(ids, out, scratch).run();
}

}  // namespace zch
