#include "host/plan.hpp"

#include <algorithm>
#include <numeric>

namespace zch {

Plan::Arrivals Plan::arrivals(std::uint32_t bucket) const {
  const auto found = std::ranges::equal_range(newcomers, bucket, {}, &Newcomer::bucket);
  return {found.begin(), found.end()};
}

void Plan::list_newcomers(std::span<const Id> ids, const std::uint32_t* counts,
                          const RecordSet& records, bool by_id) {
  const auto count = std::ranges::count(slots, kNoSlot);
  if (count == 0) return;
  newcomers.reserve(count);
  for (std::uint32_t i = 0; i < ids.size(); ++i) {
    if (is_newcomer(i, counts)) newcomers.push_back({ids[i], i, records.own_bucket(ids[i])});
  }
  if (!std::ranges::is_sorted(newcomers, {}, &Newcomer::bucket))
    sort_by_bucket(ids, counts, records);
  if (!by_id) return;
  for (auto first = newcomers.begin(); first != newcomers.end();) {
    const auto last = first + arrivals_from(&*first).size();
    std::ranges::sort(first, last, {}, &Newcomer::id);
    first = last;
  }
}

void Plan::list_uncounted(std::span<const std::uint32_t> counts) {
  if (std::ranges::count(counts, 0u) == 0) return;  // This pass is vectorized, and the next is not.
  for (std::uint32_t i = 0; i < counts.size(); ++i) {
    if (counts[i] == 0 && slots[i] != kNoSlot) uncounted.push_back(i);
  }
}

void Plan::sort_by_bucket(std::span<const Id> ids, const std::uint32_t* counts,
                          const RecordSet& records) {
  // A counting sort passes over all buckets, which only pays with many newcomers.
  if (newcomers.size() < records.buckets() / 16) {
    std::ranges::sort(newcomers, {}, &Newcomer::bucket);
    return;
  }
  std::uint32_t starts[kBuckets];
  std::fill_n(starts, records.buckets(), 0);
  for (const Newcomer& newcomer : newcomers) ++starts[newcomer.bucket];
  std::exclusive_scan(starts, starts + records.buckets(), starts, 0u);
  // To hash the IDs again costs less than a second array.
  for (std::uint32_t i = 0; i < ids.size(); ++i) {
    if (!is_newcomer(i, counts)) continue;
    const std::uint32_t bucket = records.local_bucket(ids[i]);
    newcomers[starts[bucket]++] = {ids[i], i, bucket};
  }
}

}  // namespace zch
