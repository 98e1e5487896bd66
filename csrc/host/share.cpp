#include "host/share.hpp"

#include <bit>
#include <stdexcept>

#include "host/probe_hash.hpp"
#include "host/reduce.hpp"

namespace zch {

void check_tables(std::span<const TableNumber> tables, std::span<const std::int32_t> dims) {
  if (dims.size() != tables.size() || !all_within(dims, 1, kMaxDim + 1)) {
    throw std::invalid_argument("there must be a dim per table, from 1 to 16,384");
  }
  std::vector sorted(tables.begin(), tables.end());
  std::ranges::sort(sorted);
  if (std::ranges::adjacent_find(sorted) != sorted.end()) {
    throw std::invalid_argument("a table is named twice; join its IDs");
  }
}

Share::Share(std::span<const TableNumber> numbers, std::span<const std::int32_t> dims,
             std::span<const std::int32_t> sizes, std::span<const Id> given)
    : tables(numbers.begin(), numbers.end()), own_ids(given.size()) {
  check_tables(tables, dims);
  const bool sound = sizes.size() == tables.size() && all_within(sizes, 0, given.size() + 1);
  for (std::size_t t = 0; sound && t < tables.size(); ++t) layout.add(sizes[t], dims[t]);
  if (!sound || layout.rows() != given.size() || given.size() > INT32_MAX) {
    throw std::invalid_argument("there must be a size per table, and they must add up to the IDs");
  }
  std::ranges::copy(given, own_ids.data());
  ids = own_ids.span(0, given.size());
}

bool Share::operator==(const Share& other) const {
  return tables == other.tables && layout.dims == other.layout.dims &&
         layout.starts == other.layout.starts && std::ranges::equal(ids, other.ids);
}

std::optional<std::size_t> Share::find_stray(std::uint32_t first, std::uint32_t last) const {
  const auto strays = [=](Id id) { return bucket_of(id) - first >= last - first; };
  std::uint32_t any = 0;
  vectorized([&] {
    std::uint32_t found = 0;
    for (Id id : ids) found |= strays(id);
    any = found;
  });
  if (!any) return std::nullopt;
  return std::ranges::find_if(ids, strays) - ids.begin();
}

std::optional<std::size_t> Share::find_repeat() const {
  const auto cells_for = [&](std::size_t t) { return std::bit_ceil(3 * layout.rows(t) + 1); };
  std::size_t most = 0;
  for (std::size_t t = 0; t < tables.size(); ++t) most = std::max(most, cells_for(t));
  // Open addressing, of positions. What earlier tables left is below `first`, and counts as free.
  const Buffer<std::int32_t> cells(most);
  std::ranges::fill(cells, -1);
  const ProbeHash probe = ProbeHash::of_process();
  for (std::size_t t = 0; t < tables.size(); ++t) {
    const std::int32_t first = layout.starts[t], last = layout.starts[t + 1];
    const std::size_t mask = cells_for(t) - 1;
    for (std::int32_t i = first; i < last; ++i) {
      std::size_t at = (probe(mix_id(ids[i])) >> 31) & mask;
      for (; cells[at] >= first; at = (at + 1) & mask) {
        if (ids[cells[at]] == ids[i]) return i;
      }
      cells[at] = i;
    }
  }
  return std::nullopt;
}

std::vector<double> Share::squares(const float* values, std::span<const std::int32_t> order,
                                   std::uint32_t first, std::uint32_t last) const {
  if (first > last || last > kBuckets || find_stray(first, last) ||
      !all_within(order, 0, tables.size())) {
    throw std::invalid_argument("a bucket or a table is out of range");
  }
  const Buffer<double> by_row(ids.size());
  layout.run(ids.size(), [&](std::size_t t, std::size_t begin, std::size_t end, std::size_t dim) {
    for (std::size_t i = begin; i < end; ++i) {
      by_row[i] = square_sum<double>(values + layout.offset(t, i), dim);
    }
  });
  const IeeeFloatMode mode;
  std::vector<double> totals(last - first), of_table(totals);
  for (const std::int32_t t : order) {
    for (std::size_t i = layout.starts[t]; i < layout.starts[t + 1]; ++i) {
      of_table[bucket_of(ids[i]) - first] += by_row[i];
    }
    for (std::size_t b = 0; b < totals.size(); ++b) totals[b] += std::exchange(of_table[b], 0);
  }
  return totals;
}

}  // namespace zch
