// A call's features, brought to one form. Each reads one table, and gives a row per bag of IDs.
// An unpooled ID is a bag of one, and padding is left out.
#pragma once

#include <optional>
#include <span>

#include "common/hash.hpp"
#include "common/pooling.hpp"
#include "host/buffer.hpp"
#include "host/layout.hpp"

namespace zch {

// Where a feature is in the caller's arrays.
struct FeatureInput {
  std::size_t table;
  std::size_t start, stop;  // Of its IDs.
  Pooling pooling = Pooling::kNone;
  // If pooled, of its offsets. They say where each bag starts, counted from the first of them.
  std::size_t first_offset = 0, stop_offset = 0;
  std::optional<Id> padding = std::nullopt;
};

// The features are put in the order of their tables, and a table's keep the caller's order.
// A *position* counts the IDs in that order, without the padding.
struct Bags {
  // Throws std::invalid_argument if a range or an offset is out of order or out of range.
  Bags(std::span<const std::int32_t> dims, std::span<const FeatureInput> features,
       std::span<const Id> ids, std::span<const std::int64_t> offsets);

  std::size_t positions() const { return ids.size(); }

  Layout layout;                    // Of the output: a segment per feature, and a row per bag.
  std::vector<std::int32_t> order;  // Per segment: the caller's number for the feature.
  std::vector<Pooling> poolings;    // Per segment.
  // Per segment: where its floats begin, counting those of max-pooled features only.
  std::vector<std::size_t> max_starts{0};
  std::vector<std::size_t> table_starts;  // Per table, and one more: its first position.
  Buffer<std::int32_t> starts;            // Per bag, and one more: its first position.
  Buffer<Id> ids;                         // Per position.
  Buffer<std::int32_t> sources;           // Per position: where it is in the caller's IDs.
  std::size_t source_size;                // How many IDs the caller gave.
};

}  // namespace zch
