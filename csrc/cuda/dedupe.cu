// Deduplicates and routes, into the very order of csrc/host/batch.hpp.
//
// A hash table tells each position where its ID is first seen. Then a stable sort by (shard, table,
// bucket, first sight) puts the distinct IDs in order, and each one's positions side by side.
// Padding sorts last, with one extra entry, so the last distinct key always marks the end.
#include "cuda/bags.hpp"
#include "cuda/quad.hpp"
#include "cuda/sort.hpp"

namespace zch::cuda {

inline constexpr std::int32_t kNoPosition = 0x7fffffff;

// Open addressing. A cell holds a position and stands for the ID there, so no ID is reserved.
struct FirstSights {
  std::int32_t* cells;
  Index cell_count, secret;
  std::int32_t* cell_of;  // Per position.
};

struct Routing {
  Index tables, world_size;
  Index position_bits;

  Index shard_buckets() const { return kBuckets / world_size; }
  // A segment is one table on one shard. That after the last is the padding's.
  Index first_key_of(Index segment) const { return segment * shard_buckets() << position_bits; }
  Index key_of(Index table, Id id, Index first_sight) const {
    const std::uint32_t bucket = bucket_of(id), share = shard_buckets();
    return first_key_of(bucket / share * tables + table) +
           (Index{bucket % share} << position_bits) + first_sight;
  }
};

struct Distinct {
  Id* ids;
  std::int32_t* starts;   // ID k has the sorted entries from starts[k] to starts[k + 1].
  std::int32_t* inverse;  // Position p holds ids[inverse[p]].
};

// A thread per position. Each cell ends as the lowest of its ID's positions, whoever comes first.
ZCH_KERNEL find_first_sights(Bags bags, Positions positions, FirstSights sights) {
  const Index p = thread_index();
  if (p >= positions.size || positions.features[p] == kNoFeature) return;
  const auto table_at = [&](Index at) { return bags.features[positions.features[at]].table; };
  const Id id = positions.ids[p];
  const Index table = table_at(p);
  Index cell = home_cell(id, mix(sights.secret ^ table), sights.cell_count);
  for (;; cell = next_cell(cell, sights.cell_count)) {
    const std::int32_t other = atomicCAS(&sights.cells[cell], kNoPosition, std::int32_t(p));
    if (other == kNoPosition) break;
    if (positions.ids[other] != id || table_at(other) != table) continue;
    if (p < other) atomicMin(&sights.cells[cell], std::int32_t(p));
    break;
  }
  sights.cell_of[p] = cell;
}

// A thread per entry: one for each position, and one more.
ZCH_KERNEL make_keys(Bags bags, Positions positions, FirstSights sights, Routing routing,
                     Entries entries) {
  const Index p = thread_index();
  if (p >= entries.size) return;
  const std::int32_t feature = p < positions.size ? positions.features[p] : kNoFeature;
  entries.positions[p] = p;
  entries.keys[p] = feature == kNoFeature
                        ? routing.first_key_of(routing.tables * routing.world_size)
                        : routing.key_of(bags.features[feature].table, positions.ids[p],
                                         sights.cells[sights.cell_of[p]]);
}

inline bool begins_an_id(const Entries& sorted, Index e) {
  return e < sorted.size && (e == 0 || sorted.keys[e] != sorted.keys[e - 1]);
}

// A block per tile.
ZCH_KERNEL count_distinct(Entries sorted, std::int32_t* counts) {
  std::int32_t own = 0, total = 0;
  for (Index e = sorted.tile_begin() + threadIdx.x; e < sorted.tile_end(); e += kWarp) {
    own += begins_an_id(sorted, e);
  }
  scan_warp(own, total);
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

// A block per tile. `before` has the number of IDs that begin in earlier tiles.
ZCH_KERNEL list_distinct(Entries sorted, const std::int32_t* before, Positions positions,
                         Distinct distinct) {
  std::int32_t begun = before[blockIdx.x];
  for (Index first = sorted.tile_begin(); first < sorted.tile_end(); first += kWarp) {
    const Index e = first + threadIdx.x;
    const bool begins = begins_an_id(sorted, e);
    const unsigned beginners = __ballot_sync(kAllLanes, begins);
    const std::int32_t k = begun + __popc(beginners & lower_lanes()) + begins - 1;
    begun += __popc(beginners);
    if (e >= sorted.size) continue;
    const Index p = sorted.positions[e];
    distinct.inverse[p] = k;
    if (!begins) continue;
    distinct.starts[k] = e;
    if (p < positions.size && positions.features[p] != kNoFeature)
      distinct.ids[k] = positions.ids[p];
  }
}

// A thread per segment, and one more. Writes the number of distinct IDs before each.
ZCH_KERNEL bound_segments(Entries sorted, Routing routing, Distinct distinct, Index* bounds) {
  const Index segment = thread_index();
  if (segment > routing.tables * routing.world_size) return;
  const Index entry = last_at_or_below(routing.first_key_of(segment), sorted.size,
                                       [&](Index e) { return sorted.keys[e - 1] + 1; });
  bounds[segment] = distinct.inverse[sorted.positions[entry]];
}

// A thread per position. Adds up how often each distinct ID occurs in the chosen features.
ZCH_KERNEL count_in_features(Positions positions, Distinct distinct, const std::uint8_t* chosen,
                             std::int32_t* counts) {
  const Index p = thread_index();
  if (p >= positions.size || positions.features[p] == kNoFeature) return;
  if (chosen[positions.features[p]]) atomicAdd(&counts[distinct.inverse[p]], 1);
}

// A thread per position. Points it at its ID's row, among rows that follow the layout.
ZCH_KERNEL point_at_rows(Positions positions, Distinct distinct, Layout layout, const float* flat,
                         RowPointer* rows) {
  const Index p = thread_index();
  if (p >= positions.size || positions.features[p] == kNoFeature) return;
  const Index k = distinct.inverse[p];
  rows[p] = flat + layout.segment_of(k).offset(k);
}

}  // namespace zch::cuda
