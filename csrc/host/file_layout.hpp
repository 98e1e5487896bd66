// Where each tensor lies in a shard's file, and its safetensors header. See docs/formats.md.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace zch::file_layout {

struct Table {
  std::string_view key;  // The name as it stands between JSON's quotes.
  std::int64_t rows, pending, dim, state_dim;
  bool is_bfloat16 = false;
};

// A table's tensors are its columns (ids, usage, weights, state, pending), then its summary.
inline constexpr std::size_t kTensors = 6;

struct Layout {
  std::string header;
  // For each table and tensor, from the start of the file. Equal for a tensor with no elements.
  std::vector<std::int64_t> starts, stops;
  std::int64_t head_bytes;  // The header and the summaries.
  std::int64_t file_bytes;
};

// `metadata` is a JSON object. Throws std::invalid_argument if the size would overflow.
Layout lay_out(std::string_view metadata, std::span<const Table> tables, std::int64_t buckets,
               std::int64_t summary_width);

}  // namespace zch::file_layout
