// One shard's share of a batch: the IDs of several tables, end to end, with a segment per table.
#pragma once

#include <optional>
#include <span>

#include "common/hash.hpp"
#include "host/buffer.hpp"
#include "host/layout.hpp"

namespace zch {

inline constexpr std::int32_t kMaxDim = 16384;

// XXH64 of the table's name, so that clients and workers need not agree on an order.
using TableNumber = std::uint64_t;

// Throws std::invalid_argument if a table is named twice, or a dim is out of range.
void check_tables(std::span<const TableNumber> tables, std::span<const std::int32_t> dims);

struct Share {
  Share() = default;
  // Copies and checks its arguments. Throws std::invalid_argument if they do not fit together.
  Share(std::span<const TableNumber> tables, std::span<const std::int32_t> dims,
        std::span<const std::int32_t> sizes, std::span<const Id> ids);

  std::span<const Id> ids_of(std::size_t segment) const {
    return ids.subspan(layout.starts[segment], layout.rows(segment));
  }

  bool operator==(const Share& other) const;
  // The position of an ID outside buckets [first, last), if there is one.
  std::optional<std::size_t> find_stray(std::uint32_t first, std::uint32_t last) const;
  // The position of an ID that its table has twice, if there is one.
  std::optional<std::size_t> find_repeat() const;
  // For each of buckets [first, last): the sum of the squares of its IDs' values, in double. A
  // table's rows are added in their order, and then the tables in `order`.
  std::vector<double> squares(const float* values, std::span<const std::int32_t> order,
                              std::uint32_t first, std::uint32_t last) const;

  std::vector<TableNumber> tables;
  Layout layout;
  std::span<const Id> ids;  // A Batch's, or `own_ids`.
  Buffer<Id> own_ids;

  // What the last lookup found, so that the step on these IDs need not search again. They are
  // right while the index has that stamp.
  Buffer<Slot> slots;
  std::uint64_t stamp = 0;
};

}  // namespace zch
