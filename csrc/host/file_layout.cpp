#include "host/file_layout.hpp"

#include <stdexcept>

#include "host/chunks.hpp"

namespace zch::file_layout {

using std::int64_t, std::size_t, std::to_string;

namespace {

enum Tensor : size_t { kIds, kUsage, kWeights, kState, kPending, kSummary };
constexpr std::string_view kNames[kTensors] = {"ids",   "usage",   "weights",
                                               "state", "pending", "buckets"};
constexpr int64_t kMostBytes = int64_t{1} << 62;

}  // namespace

Layout lay_out(std::string_view metadata, std::span<const Table> tables, int64_t buckets,
               int64_t summary_width) {
  Layout layout;
  layout.starts.resize(tables.size() * kTensors);
  layout.stops.resize(tables.size() * kTensors);
  std::string text = "{\"__metadata__\":";
  text += metadata;
  int64_t end = 0;
  const auto add = [&](size_t table, Tensor tensor, int64_t lines, int64_t width) {
    if (lines == 0 || width == 0) return;  // The library cannot slice an empty tensor.
    const bool is_float = tensor == kWeights || tensor == kState;
    const bool is_half = tensor == kWeights && tables[table].is_bfloat16;
    const int64_t line_bytes = width * (is_half ? 2 : is_float ? 4 : 8);
    if (lines < 0 || width < 0 || lines > (kMostBytes - end) / line_bytes) {
      throw std::invalid_argument("its tensors are too large");
    }
    const int64_t start = layout.starts[table * kTensors + tensor] = end;
    layout.stops[table * kTensors + tensor] = end += lines * line_bytes;
    text.append(",\"").append(tables[table].key).append("/").append(kNames[tensor]);
    text.append("\":{\"dtype\":\"").append(is_half ? "BF16" : is_float ? "F32" : "I64");
    text.append("\",\"shape\":[").append(to_string(lines));
    if (tensor != kIds) text.append(",").append(to_string(width));
    text.append("],\"data_offsets\":[").append(to_string(start));
    text.append(",").append(to_string(end)).append("]}");
  };

  for (size_t t = 0; t < tables.size(); ++t) add(t, kSummary, buckets, summary_width);
  const int64_t summary_bytes = end;
  // Wider elements first keeps all aligned.
  for (size_t t = 0; t < tables.size(); ++t) {
    add(t, kIds, tables[t].rows, 1);
    add(t, kUsage, tables[t].rows, chunks::kUsageWidth);
    add(t, kPending, tables[t].pending, chunks::kPendingWidth);
  }
  for (size_t t = 0; t < tables.size(); ++t) {
    if (!tables[t].is_bfloat16) add(t, kWeights, tables[t].rows, tables[t].dim);
    add(t, kState, tables[t].rows, tables[t].state_dim);
  }
  for (size_t t = 0; t < tables.size(); ++t) {
    if (tables[t].is_bfloat16) add(t, kWeights, tables[t].rows, tables[t].dim);
  }
  text += '}';
  text.append(-text.size() % 8, ' ');

  for (int shift = 0; shift < 64; shift += 8)
    layout.header += static_cast<char>(text.size() >> shift);
  layout.header += text;
  const auto data = static_cast<int64_t>(layout.header.size());
  for (int64_t& offset : layout.starts) offset += data;
  for (int64_t& offset : layout.stops) offset += data;
  layout.head_bytes = data + summary_bytes;
  layout.file_bytes = data + end;
  return layout;
}

}  // namespace zch::file_layout
