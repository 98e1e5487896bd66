// A call's features, as csrc/host/bags.hpp has them on the host.
//
// A *position* counts the IDs feature by feature. The host does not know how many each feature of
// a KeyedJaggedTensor has, so there is a position for every ID given, and the last may be unused.
#pragma once

#include "common/pooling.hpp"
#include "cuda/threads.hpp"

namespace zch::cuda {

inline constexpr Index kByOffsets = -1, kKnown = -1, kUnknown = -1;
inline constexpr std::int32_t kNoFeature = -1;

struct Feature {
  Index table, dim, pooling;
  Index has_padding, padding;
  Index weighted;         // If not, its weights count as ones.
  Index first_id, size;   // Among the caller's IDs. With a last offset, the size may be kUnknown.
  Index first_bag, bags;  // Its bags, among those of all features.
  Index length;           // The IDs of each bag, or kByOffsets.
  Index first_offset;
  Index last_offset;  // The one at which its IDs end, or kKnown if the host gave their range.
  Index first_position;
};

struct Bags {
  Feature* features;
  Index feature_count;
  const Index* offsets;
  // Set if the offsets or the weights are invalid. No kernel then follows an offset.
  std::int32_t* invalid;

  // Where a bag starts among its feature's IDs. The bag after the last gives their end.
  Index start_of(const Feature& feature, Index bag) const {
    if (bag == feature.bags) return feature.size;
    if (feature.length != kByOffsets) return bag * feature.length;
    return offsets[feature.first_offset + bag] - offsets[feature.first_offset];
  }
};

struct Positions {
  Index size;
  Id* ids;
  std::int32_t* features;  // kNoFeature for padding, and where a position is unused.
  std::int32_t* bags;      // Counted from its feature's first.
  float* weights;          // Or null, for ones.
};

}  // namespace zch::cuda
