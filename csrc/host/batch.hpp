// The distinct IDs of all tables of a call, and the way back to its positions and bags.
//
//     shard:    |       0       |       1       |
//     table:    | user |  item  | user |  item  |
//     ids:      | 7  3 | 9 1 4  | 8    | 2 6 5  |
//
// So a shard's share is one slice, of the IDs and of their rows. Within a table they go by bucket,
// and within a bucket in the order of first sight.
#pragma once

#include "host/bags.hpp"
#include "host/share.hpp"

namespace zch {

struct Batch {
  // Throws std::invalid_argument on bad tables or features, or a bad world size. Outputs that are
  // `side_by_side` are the columns of one array, in the caller's order, and have as many bags each.
  Batch(std::span<const TableNumber> tables, std::span<const std::int32_t> dims,
        std::span<const FeatureInput> features, std::span<const Id> ids,
        std::span<const std::int64_t> offsets, std::size_t world_size, bool side_by_side = false);

  // The index in `ids` of the rank's first.
  std::size_t first_of(std::size_t rank) const {
    return layout.starts[rank * shares[rank].tables.size()];
  }
  // How often each ID occurs, if the caller's ID i stands for given[i] occurrences. It saturates.
  Buffer<std::uint32_t> total_counts(const std::uint32_t* given) const;
  // How often each ID occurs in the features that are `chosen`, which go by the caller's numbers.
  Buffer<std::uint32_t> counts_in(const bool* chosen) const;

  // The floats from one row of an output of that dim to the next.
  std::size_t output_stride(std::size_t dim) const { return joint_width ? joint_width : dim; }

  Bags bags;
  std::size_t joint_width = 0;  // Of outputs that are side by side.
  Layout layout;                // Of the distinct IDs' rows: a segment per shard and table.
  Buffer<Id> ids;
  Buffer<std::uint32_t> counts;  // How often each occurs.
  Buffer<std::int32_t> inverse;  // Position p holds ids[inverse[p]].
  // ID k stands at positions[starts[k] .. starts[k + 1]], which ascend.
  Buffer<std::int32_t> positions, starts;
  std::vector<Share> shares;  // By rank.
};

}  // namespace zch
