// Deduplication and routing of one batch of IDs.
#pragma once

#include <cstdint>
#include <span>

#include "hash.hpp"

namespace zch {

// Where `deduplicate` writes. The first three have room for one entry per ID.
struct Distinct {
  Id* ids;                      // Ordered by bucket, so that each shard's share is one slice.
  std::uint32_t* counts;        // How often each occurs.
  std::int32_t* inverse;        // For each position in the batch, its index in `ids`.
  std::int32_t* bucket_starts;  // kBuckets + 1 offsets into `ids`.
};

// Returns the number of distinct IDs. Within a bucket they keep the order of first sight.
std::size_t deduplicate(std::span<const Id> ids, const Distinct& out);

// A stable counting sort: `positions[starts[k] .. starts[k + 1]]` are the places where `keys`
// holds k, ascending. Throws std::invalid_argument on a key outside [0, starts.size() - 1).
void group_positions(std::span<const std::int32_t> keys, std::span<std::int32_t> starts,
                     std::int32_t* positions);

}  // namespace zch
