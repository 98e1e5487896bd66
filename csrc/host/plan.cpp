#include "host/plan.hpp"

#include <algorithm>
#include <numeric>

namespace zch {
namespace {

using Newcomer = Plan::Newcomer;

void sort_by_bucket(std::vector<Newcomer>& newcomers, std::uint32_t buckets) {
  if (std::ranges::is_sorted(newcomers, {}, &Newcomer::bucket)) return;
  // A counting sort passes over all buckets, which only pays with many newcomers.
  if (newcomers.size() < buckets / 16) {
    std::ranges::sort(newcomers, {}, &Newcomer::bucket);
    return;
  }
  std::uint32_t starts[kBuckets];
  std::fill_n(starts, buckets, 0);
  for (const Newcomer& newcomer : newcomers) ++starts[newcomer.bucket];
  std::exclusive_scan(starts, starts + buckets, starts, 0u);
  std::vector<Newcomer> sorted(newcomers.size());
  for (const Newcomer& newcomer : newcomers) sorted[starts[newcomer.bucket]++] = newcomer;
  newcomers = std::move(sorted);
}

}  // namespace

Plan::Arrivals Plan::arrivals(std::uint32_t bucket) const {
  const auto found = std::ranges::equal_range(newcomers, bucket, {}, &Newcomer::bucket);
  return {found.begin(), found.end()};
}

void Plan::sort_newcomers(std::uint32_t buckets, bool by_id) {
  sort_by_bucket(newcomers, buckets);
  if (!by_id) return;
  for (auto first = newcomers.begin(); first != newcomers.end();) {
    const auto last = first + arrivals_from(&*first).size();
    std::ranges::sort(first, last, {}, &Newcomer::id);
    first = last;
  }
}

}  // namespace zch
