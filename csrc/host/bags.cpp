#include "host/bags.hpp"

#include <numeric>
#include <stdexcept>

namespace zch {
namespace {

std::size_t bags_in(const FeatureInput& feature) {
  const bool pooled = feature.pooling != Pooling::kNone;
  return pooled ? feature.stop_offset - feature.first_offset : feature.stop - feature.start;
}

void check(const FeatureInput& feature, std::size_t tables, std::size_t ids,
           std::span<const std::int64_t> offsets) {
  if (feature.table >= tables || feature.start > feature.stop || feature.stop > ids ||
      feature.first_offset > feature.stop_offset || feature.stop_offset > offsets.size()) {
    throw std::invalid_argument("a feature is out of range");
  }
  if (feature.pooling == Pooling::kNone) return;
  const auto own = offsets.subspan(feature.first_offset, bags_in(feature));
  const std::int64_t size = feature.stop - feature.start;
  const bool fits = own.empty() ? size == 0
                                : own.front() >= 0 && std::ranges::is_sorted(own) &&
                                      own.back() - own.front() <= size;
  if (!fits) throw std::invalid_argument("offsets are out of order or out of range");
}

// Where each of the feature's bags starts, if it has no padding and begins at position `first`.
void write_starts(const FeatureInput& feature, std::span<const std::int64_t> offsets,
                  std::int32_t first, std::span<std::int32_t> starts) {
  if (feature.pooling == Pooling::kNone) return std::iota(starts.begin(), starts.end(), first);
  const auto own = offsets.subspan(feature.first_offset, starts.size());
  for (std::size_t b = 0; b < own.size(); ++b) starts[b] = first + (own[b] - own[0]);
}

// Closes up positions [starts.front(), end). Returns their new end.
std::int32_t drop_padding(Id padding, std::span<std::int32_t> starts, std::int32_t end, Id* ids,
                          std::int32_t* sources) {
  std::int32_t kept = starts.front();
  for (std::size_t b = 0; b < starts.size(); ++b) {
    const std::int32_t stop = b + 1 < starts.size() ? starts[b + 1] : end;
    for (std::int32_t p = std::exchange(starts[b], kept); p < stop; ++p) {
      ids[kept] = ids[p], sources[kept] = sources[p];
      kept += ids[kept] != padding;
    }
  }
  return kept;
}

}  // namespace

Bags::Bags(std::span<const std::int32_t> dims, std::span<const FeatureInput> features,
           std::span<const Id> given, std::span<const std::int64_t> offsets)
    : order(features.size()), table_starts(dims.size() + 1), source_size(given.size()) {
  std::size_t size = 0;
  for (const FeatureInput& feature : features) {
    check(feature, dims.size(), given.size(), offsets);
    size += feature.stop - feature.start;
  }
  if (std::max(size, given.size()) >= INT32_MAX) throw std::invalid_argument("too many IDs");
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::int32_t f) { return features[f].table; });
  for (const std::int32_t f : order) {
    const FeatureInput& feature = features[f];
    const std::size_t bags = bags_in(feature), dim = dims[feature.table];
    layout.add(bags, dim);
    poolings.push_back(feature.pooling);
    max_starts.push_back(max_starts.back() + (feature.pooling == Pooling::kMax ? bags * dim : 0));
  }

  starts = Buffer<std::int32_t>(layout.rows() + 1);
  ids = Buffer<Id>(size), sources = Buffer<std::int32_t>(size);
  std::int32_t end = 0;
  for (std::size_t segment = 0; segment < order.size(); ++segment) {
    const FeatureInput& feature = features[order[segment]];
    const auto own = starts.span(layout.starts[segment], layout.starts[segment + 1]);
    const std::int32_t first = std::exchange(end, end + (feature.stop - feature.start));
    vectorized([&] {
      write_starts(feature, offsets, first, own);
      std::copy(given.data() + feature.start, given.data() + feature.stop, ids.data() + first);
      std::iota(sources.data() + first, sources.data() + end, std::int32_t(feature.start));
    });
    if (feature.padding && end > first) {
      end = drop_padding(*feature.padding, own, end, ids.data(), sources.data());
    }
    table_starts[feature.table + 1] += end - first;
  }
  std::partial_sum(table_starts.begin(), table_starts.end(), table_starts.begin());
  starts[layout.rows()] = end;
  ids.shorten(end), sources.shorten(end);
}

}  // namespace zch
