#include "host/merge.hpp"

#include <atomic>
#include <bit>
#include <numeric>
#include <stdexcept>

#include "host/probe_hash.hpp"
#include "host/reduce.hpp"

namespace zch {
namespace {

constexpr std::size_t kBlockFloats = 1 << 16;
static_assert(kBlockFloats >= kMaxDim);

// A stable counting sort by `key_of`, which gives less than `keys`.
template <class KeyOf>
std::vector<std::int32_t> sorted_by(const std::vector<std::int32_t>& items, std::size_t keys,
                                    const KeyOf& key_of) {
  std::vector<std::int32_t> next(keys + 1), sorted(items.size());
  for (const std::int32_t item : items) ++next[key_of(item) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (const std::int32_t item : items) sorted[next[key_of(item)]++] = item;
  return sorted;
}

}  // namespace

void UpdateMerger::add(const Share& share, const float* gradients, const std::uint32_t* counts,
                       const double* lr, const double* momentum) {
  reserve(entries_.size() + share.ids.size());
  const IeeeFloatMode mode;
  const Layout& layout = share.layout;
  for (std::size_t t = 0; t < layout.segments(); ++t) {
    const std::uint32_t table = table_of(share, t, {lr[t], momentum[t]});
    const std::size_t dim = layout.dims[t], end = layout.starts[t + 1];
    for (std::size_t i = layout.starts[t]; i < end; ++i, gradients += dim) {
      if (i + kRowsAhead < end)
        prefetch_line(&cells_[first_cell(table, share.ids[i + kRowsAhead])]);
      std::int32_t& cell = cell_of(table, share.ids[i]);
      if (cell < 0) {
        cell = entries_.size();
        entries_.push_back({share.ids[i], gradients, counts[i], table, false});
        continue;
      }
      Entry& entry = entries_[cell];
      float* sum = entry.owns_sum ? const_cast<float*>(entry.sum) : new_row(dim);
      for (std::size_t j = 0; j < dim; ++j) sum[j] = entry.sum[j] + gradients[j];
      entry.sum = sum, entry.owns_sum = true;
      entry.count += std::min(counts[i], UINT32_MAX - entry.count);
    }
  }
  ++parts_;
}

std::uint32_t UpdateMerger::table_of(const Share& share, std::size_t segment, Rates rates) {
  const Table given{share.tables[segment], share.layout.dims[segment], rates};
  const auto [found, is_new] = table_by_number_.try_emplace(given.number, tables_.size());
  if (is_new) tables_.push_back(given);
  const Table& known = tables_[found->second];
  if (known.dim != given.dim) throw std::invalid_argument("the parts differ in a table's dim");
  if (known.rates != rates && !disputed_) disputed_ = given.number;
  return found->second;
}

void UpdateMerger::reserve(std::size_t entries) {
  if (entries > INT32_MAX) throw std::invalid_argument("the parts have too many IDs");
  if (2 * entries < cells_.size()) return;
  cells_.assign(std::bit_ceil(4 * entries + 1), -1);
  entries_.reserve(cells_.size() / 2);
  for (std::size_t e = 0; e < entries_.size(); ++e) cell_of(entries_[e].table, entries_[e].id) = e;
}

std::size_t UpdateMerger::first_cell(std::uint32_t table, Id id) const {
  const ProbeHash probe = ProbeHash::of_process();
  return probe(probe(mix_id(id)) + table) & (cells_.size() - 1);
}

// The cell that has the ID, or else the free one where it belongs.
std::int32_t& UpdateMerger::cell_of(std::uint32_t table, Id id) {
  std::size_t at = first_cell(table, id);
  while (cells_[at] >= 0 &&
         (entries_[cells_[at]].id != id || entries_[cells_[at]].table != table)) {
    at = (at + 1) & (cells_.size() - 1);
  }
  return cells_[at];
}

float* UpdateMerger::new_row(std::size_t dim) {
  if (blocks_.empty() || block_used_ + dim > kBlockFloats) {
    blocks_.emplace_back(kBlockFloats);
    block_used_ = 0;
  }
  return &blocks_.back()[std::exchange(block_used_, block_used_ + dim)];
}

std::vector<std::int32_t> UpdateMerger::in_order(
    const std::vector<std::uint32_t>& place_of_table) const {
  std::vector<std::int32_t> order(entries_.size());
  std::iota(order.begin(), order.end(), 0);
  order = sorted_by(order, kBuckets, [&](std::int32_t e) { return bucket_of(entries_[e].id); });
  return sorted_by(order, tables_.size(),
                   [&](std::int32_t e) { return place_of_table[entries_[e].table]; });
}

MergedUpdate UpdateMerger::averaged() const {
  std::vector<std::uint32_t> by_dim(tables_.size()), place_of_table(tables_.size());
  std::iota(by_dim.begin(), by_dim.end(), 0);
  std::ranges::sort(by_dim, {}, [&](std::uint32_t t) { return std::pair(tables_[t].dim, t); });

  MergedUpdate merged;
  std::vector<TableNumber> numbers;
  std::vector<std::int32_t> dims, sizes(tables_.size());
  for (const std::uint32_t t : by_dim) {
    place_of_table[t] = numbers.size();
    numbers.push_back(tables_[t].number), dims.push_back(tables_[t].dim);
    merged.lr.push_back(tables_[t].rates.lr), merged.momentum.push_back(tables_[t].rates.momentum);
  }

  const std::size_t size = entries_.size();
  const Buffer<Id> ids(size);
  const Buffer<const float*> sums(size);
  merged.counts = Buffer<std::uint32_t>(size);
  std::size_t at = 0;
  for (const std::int32_t e : in_order(place_of_table)) {
    const Entry& entry = entries_[e];
    ++sizes[place_of_table[entry.table]];
    ids[at] = entry.id, sums[at] = entry.sum, merged.counts[at] = entry.count;
    ++at;
  }
  merged.share = Share(numbers, dims, sizes, ids.span(0, size));

  const Layout& layout = merged.share.layout;
  merged.gradients = Buffer<float>(layout.floats());
  std::atomic<std::size_t> first_overflowed{numbers.size()};
  layout.run(size, [&, rows = sums.data(), out = merged.gradients.data(), divisor = float(parts_)](
                       std::size_t t, std::size_t begin, std::size_t end, std::size_t dim) {
    float* __restrict mean = out + layout.offset(t, begin);
    TopExponent top;
    for (std::size_t i = begin; i < end; ++i, mean += dim) {
      if (i + kRowsAhead < size) prefetch_bytes(rows[i + kRowsAhead], 4 * dim);
      for (std::size_t j = 0; j < dim; ++j) mean[j] = rows[i][j] / divisor;
      top.add(mean, dim);
    }
    if (top.is_below(TopExponent::kInfinite)) return;
    for (std::size_t first = first_overflowed; t < first;) {
      first_overflowed.compare_exchange_weak(first, t);
    }
  });
  if (first_overflowed < numbers.size()) merged.overflowed = numbers[first_overflowed];
  return merged;
}

}  // namespace zch
