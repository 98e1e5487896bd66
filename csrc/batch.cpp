#include "batch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "simd.hpp"

namespace zch {
namespace {

struct Seen {
  Id id;
  std::uint32_t count;
  std::uint32_t bucket;  // Once the ID has its place in the output: that place.
};

struct Scratch {
  std::vector<std::int32_t> cells;  // Open addressing; indices into `seen`, or -1.
  std::vector<Seen> seen;
};

// Fills `scratch.seen` in order of first sight, and `order` with each position's index in it.
std::size_t collect(std::span<const Id> ids, Scratch& scratch, std::int32_t* order) {
  scratch.cells.assign(std::bit_ceil(3 * ids.size() + 1), -1);
  if (scratch.seen.size() < ids.size()) scratch.seen.resize(ids.size());
  std::int32_t* cells = scratch.cells.data();
  Seen* seen = scratch.seen.data();
  const auto mask = static_cast<std::uint32_t>(scratch.cells.size() - 1);
  const ProbeHash probe = ProbeHash::of_process();

  constexpr std::size_t kBlock = 256;
  std::int32_t distinct = 0;
  for (std::size_t base = 0; base < ids.size(); base += kBlock) {
    const std::size_t size = std::min(kBlock, ids.size() - base);
    std::uint64_t mixed[kBlock];
    std::uint32_t homes[kBlock];
    for (std::size_t i = 0; i < size; ++i) {
      mixed[i] = mix_id(ids[base + i]);
      homes[i] = probe(mixed[i]) & mask;
    }
    for (std::size_t i = 0; i < size; ++i) __builtin_prefetch(cells + homes[i]);
    for (std::size_t i = 0; i < size; ++i) {
      const Id id = ids[base + i];
      std::uint32_t at = homes[i];
      while (cells[at] >= 0 && seen[cells[at]].id != id) at = (at + 1) & mask;
      if (cells[at] < 0) {
        seen[distinct] = {id, 0, bucket_of_mixed(mixed[i])};
        cells[at] = distinct++;
      }
      ++seen[cells[at]].count;
      order[base + i] = cells[at];
    }
  }
  return distinct;
}

}  // namespace

std::size_t deduplicate(std::span<const Id> ids, const Distinct& out) {
  constexpr std::size_t kMostKeptIds = 1 << 20;
  thread_local Scratch kept;
  Scratch temporary;
  Scratch& scratch = ids.size() <= kMostKeptIds ? kept : temporary;

  std::size_t distinct = 0;
  vectorized([&] { distinct = collect(ids, scratch, out.inverse); });
  const std::span seen(scratch.seen.data(), distinct);

  std::array<std::int32_t, kBuckets + 1> next{};
  for (const Seen& entry : seen) ++next[entry.bucket + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next, out.bucket_starts);
  for (Seen& entry : seen) {
    const std::int32_t place = next[entry.bucket]++;
    out.ids[place] = entry.id;
    out.counts[place] = entry.count;
    entry.bucket = place;
  }
  for (std::size_t i = 0; i < ids.size(); ++i) out.inverse[i] = seen[out.inverse[i]].bucket;
  return distinct;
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
