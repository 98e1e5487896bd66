#include "batch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "memory.hpp"
#include "simd.hpp"

namespace zch {
namespace {

struct Entry {
  Id id;
  std::int32_t position;
  std::uint32_t hash;
};

struct Scratch {
  std::vector<std::uint64_t> keys;  // Per position: the probe hash above the bucket.
  std::vector<Entry> entries;       // Grouped by bucket.
  std::vector<std::int32_t> cells;  // One bucket's open addressing, of indices into the output.
};

// A stable counting sort. Returns where each bucket ends.
std::array<std::int32_t, kBuckets> sort_by_bucket(std::span<const Id> ids, Scratch& scratch) {
  if (scratch.entries.size() < ids.size()) {
    scratch.keys.resize(ids.size());
    scratch.entries.resize(ids.size());
  }
  std::uint64_t* __restrict keys = scratch.keys.data();
  Entry* entries = scratch.entries.data();
  const ProbeHash probe = ProbeHash::of_process();
  vectorized([&] {
    for (std::size_t i = 0, size = ids.size(); i < size; ++i) {
      const std::uint64_t mixed = mix_id(ids[i]);
      keys[i] = probe(mixed) << 32 | bucket_of_mixed(mixed);
    }
  });
  std::array<std::int32_t, kBuckets> next{};
  for (std::size_t i = 0; i < ids.size(); ++i) ++next[static_cast<std::uint32_t>(keys[i])];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for (std::int32_t i = 0; i < std::ssize(ids); ++i) {
    Entry* entry = entries + next[static_cast<std::uint32_t>(keys[i])]++;
    *entry = {ids[i], i, static_cast<std::uint32_t>(keys[i] >> 32)};
    prefetch_line(entry + 1);
  }
  return next;
}

// Appends one bucket's distinct IDs to the `distinct` that `out` has, and returns the new number.
std::int32_t collect(std::span<const Entry> entries, std::int32_t distinct, Scratch& scratch,
                     const Distinct& out) {
  // Sparse while it fits the first-level cache, as a collision costs a mispredicted branch.
  const std::size_t size = std::bit_ceil((entries.size() <= 512 ? 16 : 2) * entries.size());
  if (scratch.cells.size() < size) scratch.cells.resize(size, -1);
  std::int32_t* cells = scratch.cells.data();
  // What earlier buckets left in the cells is below this, and counts as free.
  const std::int32_t first = distinct;
  for (const Entry& entry : entries) {
    std::size_t at = entry.hash & (size - 1);
    while (cells[at] >= first && out.ids[cells[at]] != entry.id) at = (at + 1) & (size - 1);
    if (cells[at] < first) {
      out.ids[distinct] = entry.id;
      out.counts[distinct] = 1;
      out.inverse[entry.position] = cells[at] = distinct++;
    } else {
      ++out.counts[cells[at]];
      out.inverse[entry.position] = cells[at];
    }
  }
  return distinct;
}

}  // namespace

// Routing comes first, so that each bucket's hash table is small enough to stay in the cache.
std::size_t deduplicate(std::span<const Id> ids, const Distinct& out) {
  constexpr std::size_t kMostKeptIds = 1 << 21;
  thread_local Scratch kept;
  Scratch temporary;
  Scratch& scratch = ids.size() <= kMostKeptIds ? kept : temporary;
  scratch.cells.clear();

  const auto ends = sort_by_bucket(ids, scratch);
  std::int32_t distinct = 0, begin = 0;
  for (std::uint32_t bucket = 0; bucket < kBuckets; begin = ends[bucket++]) {
    out.bucket_starts[bucket] = distinct;
    if (begin == ends[bucket]) continue;
    const Entry* entries = scratch.entries.data();
    distinct = collect({entries + begin, entries + ends[bucket]}, distinct, scratch, out);
  }
  return out.bucket_starts[kBuckets] = distinct;
}

void group_positions(std::span<const std::int32_t> keys, std::span<std::int32_t> starts,
                     std::int32_t* positions) {
  std::ranges::fill(starts, 0);
  for (std::int32_t key : keys) {
    if (static_cast<std::size_t>(key) >= starts.size() - 1) {
      throw std::invalid_argument("a key is out of range");
    }
    ++starts[key];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (std::size_t i = keys.size(); i-- > 0;) positions[--starts[keys[i]]] = i;
}

}  // namespace zch
