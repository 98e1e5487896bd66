// From a caller's IDs and offsets to positions. The host has seen none of their values.
#include "cuda/bags.hpp"

namespace zch::cuda {

// Offsets that came as one array. They must ascend from 0, and stay within `ids`.
struct OffsetRun {
  Index first, count, ids;
  Index has_end;  // Whether the last must be the number of IDs.
};

// A thread per offset.
ZCH_KERNEL check_offsets(Bags bags, Index count, const OffsetRun* runs, Index run_count) {
  const Index at = thread_index();
  if (at >= count) return;
  const OffsetRun run =
      runs[last_at_or_below(at, run_count, [&](Index r) { return runs[r].first; })];
  const Index offset = bags.offsets[at];
  const bool ascends = at == run.first ? offset == 0 : offset >= bags.offsets[at - 1];
  const bool is_end = run.has_end && at == run.first + run.count - 1;
  if (!ascends || (is_end ? offset != run.ids : offset > run.ids)) atomicOr(bags.invalid, 1);
}

// One warp. Gives each feature its IDs and positions, or none if the offsets are invalid.
ZCH_KERNEL place_features(Bags bags) {
  const bool were_invalid = *bags.invalid;
  __syncwarp();
  Index positions = 0;
  for (Index first = 0; first < bags.feature_count; first += kWarp) {
    const bool has_one = first + threadIdx.x < bags.feature_count;
    Feature* feature = has_one ? &bags.features[first + threadIdx.x] : nullptr;
    if (feature && were_invalid) {
      feature->size = 0;
    } else if (feature && feature->last_offset != kKnown) {
      feature->first_id = bags.offsets[feature->first_offset];
      const Index size = bags.offsets[feature->last_offset] - feature->first_id;
      // The host may have sized an output by a number that the offsets do not bear out.
      const bool fits = feature->size == kUnknown || feature->size == size;
      if (!fits) atomicOr(bags.invalid, 1);
      feature->size = fits ? size : 0;
    }
    const Index before = scan_warp(feature ? feature->size : 0, positions);
    if (feature) feature->first_position = before;
  }
}

// A thread per position.
ZCH_KERNEL list_positions(Bags bags, const Id* ids, const float* weights, Positions positions) {
  const Index p = thread_index();
  if (p >= positions.size) return;
  const Index f = last_at_or_below(p, bags.feature_count,
                                   [&](Index i) { return bags.features[i].first_position; });
  const Feature& feature = bags.features[f];
  const Index own = p - feature.first_position;
  if (own >= feature.size) {
    positions.features[p] = kNoFeature, positions.bags[p] = 0;
    return;
  }
  const Id id = positions.ids[p] = ids[feature.first_id + own];
  positions.features[p] = feature.has_padding && id == feature.padding ? kNoFeature : f;
  positions.bags[p] =
      feature.length != kByOffsets
          ? own / feature.length
          : last_at_or_below(own, feature.bags, [&](Index b) { return bags.start_of(feature, b); });
  if (!weights) return;
  const float weight = positions.weights[p] =
      feature.weighted ? weights[feature.first_id + own] : 1;
  if (weight != 1 && Pooling(feature.pooling) != Pooling::kSum) atomicOr(bags.invalid, 1);
}

}  // namespace zch::cuda
