// What TableIndex::plan found out about a step, for `reserve` and `commit`.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "host/record_set.hpp"

namespace zch {

// A step that is checked and has its memory. It is good until the index next changes.
struct Plan {
  struct Newcomer {
    Id id;
    std::uint32_t position;
    std::uint32_t bucket;
  };
  // The newcomers of one bucket.
  using Arrivals = std::span<const Newcomer>;

  Arrivals arrivals(std::uint32_t bucket) const;
  // These walk the buckets that have newcomers, in order. Past the last they give an empty span.
  Arrivals first_arrivals() const { return arrivals_from(newcomers.data()); }
  Arrivals arrivals_after(Arrivals last) const { return arrivals_from(last.data() + last.size()); }

  // Lists the counted IDs that have no slot by bucket, and with `by_id` by ID within each.
  // Without `counts` all are counted. Throws std::invalid_argument on an ID of another shard.
  void list_newcomers(std::span<const Id> ids, const std::uint32_t* counts,
                      const RecordSet& records, bool by_id);
  void list_uncounted(std::span<const std::uint32_t> counts);

  std::int64_t step, clock;
  bool forced;           // For `assign`: no admission threshold and no eviction.
  bool crowded = false;  // Some bucket has more newcomers than room.
  std::vector<Slot> slots;
  std::vector<Newcomer> newcomers;
  std::vector<std::uint32_t> uncounted;  // The positions of the known IDs whose count is zero.
  std::size_t slot_end = 0;              // Rows needed after the step, at most.
  std::size_t pending_slot_end = 0;
  std::size_t clock_bytes = 0;      // What the records of today need, as the clock leaves the step.
  std::size_t eviction_bytes = 0;   // What they need, as a bucket is crowded for the first time.
  std::size_t uncounted_bytes = 0;  // What they need, as the first row is trained without a count.
  std::optional<Id> overflow;       // If forced: an ID that does not fit.
  std::uint64_t generation;

  // Room for the commit to work in, which `reserve` takes.
  std::vector<std::uint32_t> totals;  // For LFU: each ID's count after the step.
  std::vector<Record> waiting;        // One bucket's newcomers that get no row.

 private:
  bool is_newcomer(std::size_t position, const std::uint32_t* counts) const {
    return slots[position] == kNoSlot && (!counts || counts[position] > 0);
  }
  void sort_by_bucket(std::span<const Id> ids, const std::uint32_t* counts,
                      const RecordSet& records);
  Arrivals arrivals_from(const Newcomer* first) const {
    const Newcomer *last = first, *end = newcomers.data() + newcomers.size();
    while (last != end && last->bucket == first->bucket) ++last;
    return {first, last};
  }
};

}  // namespace zch
