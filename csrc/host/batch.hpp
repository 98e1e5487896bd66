// Deduplication and routing of one batch of IDs.
#pragma once

#include <cstdint>
#include <span>

#include "common/hash.hpp"

namespace zch {

// Where `deduplicate` writes. Each has room for one entry per ID, unless it says otherwise.
struct Distinct {
  Id* ids;                      // Ordered by bucket, so that each shard's share is one slice.
  std::uint32_t* counts;        // How often each occurs.
  std::int32_t* inverse;        // For each position in the batch, its index in `ids`.
  std::int32_t* positions;      // ID k stands at positions[starts[k] .. starts[k + 1]], ascending.
  std::int32_t* starts;         // One more than there are IDs.
  std::int32_t* bucket_starts;  // kBuckets + 1 offsets into `ids`.
};

// Returns the number of distinct IDs. Within a bucket they keep the order of first sight.
std::size_t deduplicate(std::span<const Id> ids, const Distinct& out);

}  // namespace zch
