#include "batch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "memory.hpp"
#include "threads.hpp"

namespace zch {
namespace {

constexpr std::size_t kIdsPerPart = 8192, kMostParts = 8;
// A run of so many entries has a hash table that fits the first-level cache.
constexpr std::int32_t kRun = 256;

using PerBucket = std::array<std::int32_t, kBuckets + 1>;

struct Entry {
  Id id;
  std::int32_t position;
  std::uint32_t hash;
};

struct Scratch {
  std::vector<std::uint64_t> keys;  // Per position: the probe hash above the bucket.
  std::vector<Entry> entries;       // By bucket, then position.
  std::vector<std::int32_t> ranks;  // Per entry: where its ID is in the output, before `close_up`.
};

// Sorts by bucket first, so that the hash tables stay small. Each phase has a part per thread: a
// range of positions or of buckets. No result depends on their number.
class Deduplication {
 public:
  Deduplication(std::span<const Id> ids, const Distinct& out, Scratch& scratch)
      : ids_(ids),
        out_(out),
        keys_(scratch.keys.data()),
        entries_(scratch.entries.data()),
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

  void count(std::size_t part) {
    const std::int32_t begin = first_position(part), end = first_position(part + 1);
    const ProbeHash probe = ProbeHash::of_process();
    const Id* ids = ids_.data();
    std::uint64_t* keys = keys_;
    PerBucket& counts = next_[part] = {};
    for (std::int32_t i = begin; i < end; ++i) {
      const std::uint64_t mixed = mix_id(ids[i]);
      const std::uint32_t bucket = mixed % kBuckets;
      keys[i] = (probe(mixed) & ~std::uint64_t{0xffffffff}) | bucket;
      ++counts[bucket];
    }
  }

  // Until `invert`, the inverse says where each position's entry is.
  void sort(std::size_t part) {
    const Id* ids = ids_.data();
    const std::uint64_t* keys = keys_;
    Entry* entries = entries_;
    std::int32_t* places = out_.inverse;
    for (std::int32_t i = first_position(part), end = first_position(part + 1); i < end; ++i) {
      const std::uint64_t key = keys[i];
      Entry* entry = entries + (places[i] = next_[part][static_cast<std::uint32_t>(key)]++);
      *entry = {ids[i], i, static_cast<std::uint32_t>(key >> 32)};
      prefetch_line(entry + 1);
    }
  }

  // A part writes its IDs from where its entries begin, as it cannot know the earlier parts' sum.
  void collect(std::size_t part) {
    std::vector<std::int32_t> cells;
    std::uint32_t bucket = first_bucket(part);
    std::int32_t distinct = first_entry_[bucket];
    for (const std::uint32_t last = first_bucket(part + 1); bucket < last;) {
      const std::int32_t begin = first_entry_[bucket];
      while (++bucket < last && first_entry_[bucket + 1] - begin <= kRun) {
      }
      const std::size_t entries = first_entry_[bucket] - begin;
      // Sparse while it fits the cache, as a collision costs a mispredicted branch.
      const std::size_t size = std::bit_ceil((entries <= 2 * kRun ? 16 : 2) * entries);
      if (cells.size() < size) cells.resize(size, -1);
      distinct = collect_run(begin, first_entry_[bucket], distinct, {cells.data(), size});
    }
    part_end_[part] = distinct;
  }

  // What earlier runs left in the cells is below `first`, and counts as free.
  std::int32_t collect_run(std::int32_t begin, std::int32_t end, std::int32_t first,
                           std::span<std::int32_t> cells) const {
    const Distinct out = out_;
    const Entry* entries = entries_;
    std::int32_t* ranks = ranks_;
    std::int32_t distinct = first;
    std::fill(out.counts + first, out.counts + first + (end - begin), 0);
    for (std::int32_t e = begin; e < end; ++e) {
      // Written as if it were new, so that no branch depends on whether it is.
      const Id id = out.ids[distinct] = entries[e].id;
      std::size_t at = entries[e].hash - 1;
      std::int32_t rank;
      do {
        rank = cells[at = (at + 1) & (cells.size() - 1)];
        rank += (distinct - rank) & ((rank - first) >> 31);
      } while (out.ids[rank] != id);
      ++out.counts[ranks[e] = cells[at] = rank];
      distinct += rank == distinct;
    }
    for (std::int32_t k = first, total = begin; k < distinct; ++k) {
      out.starts[k] = total += out.counts[k];
    }
    for (std::int32_t e = end; e-- > begin;) {
      out.positions[--out.starts[ranks[e]]] = entries[e].position;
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
      inverse[i] = ranks_[inverse[i]] - gaps_[static_cast<std::uint32_t>(keys_[i])];
    }
  }

  const std::span<const Id> ids_;
  const Distinct out_;
  std::uint64_t* const keys_;
  Entry* const entries_;
  std::int32_t* const ranks_;
  const std::size_t parts_;
  PerBucket next_[kMostParts], first_entry_, gaps_;
  std::int32_t part_end_[kMostParts];
};

}  // namespace

std::size_t deduplicate(std::span<const Id> ids, const Distinct& out) {
  constexpr std::size_t kMostKeptIds = 1 << 21;
  thread_local Scratch kept;
  Scratch temporary;
  Scratch& scratch = ids.size() <= kMostKeptIds ? kept : temporary;
  if (scratch.ranks.size() < ids.size()) {
    scratch.keys.resize(ids.size());
    scratch.entries.resize(ids.size());
    scratch.ranks.resize(ids.size());
  }
  return Deduplication(ids, out, scratch).run();
}

}  // namespace zch
