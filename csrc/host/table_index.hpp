// One table's IDs on one shard: who has a slot, who gets one, and who loses one.
// Every decision looks at one bucket only, so none depends on the world size.
// A reserved commit, `expire` and `remove` cannot fail. They ask for memory only for victim queues,
// the removal log and a watcher's list, and each of those does without.
// Const calls may overlap each other; the others need the index to themselves.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/slot_change.hpp"
#include "host/changed_slots.hpp"
#include "host/oldest_clocks.hpp"
#include "host/plan.hpp"
#include "host/record_set.hpp"
#include "host/removal_log.hpp"
#include "host/victims.hpp"

namespace zch {

enum class Eviction { kNone, kLru, kLfu };

struct Policy {
  std::optional<std::size_t> quota;  // Records per bucket.
  Eviction eviction = Eviction::kNone;
  std::optional<std::int64_t> ttl;
  std::uint32_t min_count = 1;
  // Gives each bucket quota + 1 consecutive slots, of which the last stays free.
  bool aligned_slots = false;
};

// What a step did with an ID's slot.
enum Outcome : std::uint8_t { kKept = 0, kTookFreeSlot = 1, kTookVictimSlot = 2 };

// A record as it was before it changed or left, and the slot that still holds its row.
struct Displaced {
  Record record;
  Slot slot;
  std::int64_t last_change;
};

class TableIndex {
 public:
  using Counters = std::array<std::int64_t, 3>;
  enum Counter { kEvicted, kExpired, kRejected };

  TableIndex(std::uint32_t first_bucket, std::uint32_t buckets, const Policy& policy);

  const RecordSet& live() const { return live_.records; }
  // IDs below `min_count`. They have counts but no rows.
  const RecordSet& pending() const { return pending_.records; }
  // One for each bucket, to write to. The first call allocates them.
  std::span<Counters> counters();
  // The same, to read. It is empty if none has been needed, and then all are zero.
  std::span<const Counters> counters_if_any() const { return counters_; }
  std::int64_t rejected() const { return rejected_; }
  // All that the index holds, in O(1). Freed slots count until `compact`. So do the victim queues
  // that it is going to need, as a step on known IDs is never refused for their sake.
  std::size_t bytes() const;
  // An upper estimate of what so many more records add to bytes().
  std::size_t growth_bound(std::size_t rows, std::size_t pending) const;

  // Changes with the records. Slots that were found at this generation are still right.
  std::uint64_t generation() const { return generation_; }

  // `step` is above every record's. `found` are the IDs' slots at this generation, or null.
  // `counts` are those of the commit, or null if none of them is zero. Neither call changes a
  // record.
  Plan plan(std::span<const Id> ids, std::int64_t step, std::int64_t clock, bool forced,
            const Slot* found = nullptr, const std::uint32_t* counts = nullptr) const;
  void reserve(Plan& plan);
  // Expires, protects the step's IDs, then admits. They are distinct, and `counts` are their
  // occurrences. An ID whose count is zero gets its slot if it still has one after that, and its
  // record stays as it is. With a quota and no `min_count`, `counts` may be null, and the IDs then
  // may repeat.
  void commit(Plan& plan, const std::uint32_t* counts, Slot* slots, std::uint8_t* outcomes);

  // Before this clock, `expire` does nothing. It is INT64_MAX with no TTL or no records.
  std::int64_t next_expiry() const;
  // Returns the number of live records that left.
  std::size_t expire(std::int64_t step, std::int64_t clock);
  // Without a step, the removals go untracked.
  void remove(std::span<const Id> ids, std::optional<std::int64_t> step);

  // Gives freed slots back. The rows must have moved already, as live().for_moves says.
  void compact() noexcept;
  // Frees what has grown without a plan and only saves time: the removal log, and queues that have
  // outgrown what bytes() allows them. `step` is the last one.
  void shed(std::int64_t step) noexcept;

  const RemovalLog& removals() const { return removals_; }
  // The IDs of buckets [first, last) that left after `step` and are still gone, by bucket and
  // then by ID. It leaves out the buckets whose log does not reach back so far.
  std::vector<Id> removed_since(std::uint32_t first, std::uint32_t last, std::int64_t step) const;

  // From now on, lists each record last changed at or before `step` as it changes or leaves.
  void watch(std::optional<std::int64_t> step) { watched_ = step.value_or(-1); }
  // Empties that list. Throws std::bad_alloc if some found no room in it.
  std::vector<Displaced> take_displaced(bool pending);

  // From now on, lists the live set's slots as they change, beginning with all that it has.
  void list_changed_slots();
  std::size_t changed_slots() const { return changed_ ? changed_->size() : 0; }
  // Moves as many of them as fit into `out`, as they are now. Returns how many.
  std::size_t take_changed_slots(std::int64_t table, std::span<SlotChange> out) noexcept;

  // Adds saved records, ignoring the policy; `trim` then applies it and says how many it dropped.
  // Throws std::invalid_argument on a repeated ID or one of another shard.
  void load(std::span<const Record> records, bool pending, Slot* slots);
  std::size_t trim(std::int64_t step, std::int64_t clock);
  // For aligned slots: `records[s]` goes to slot s, unless its count is zero.
  void load_aligned(std::span<const Record> records);

 private:
  // A RecordSet that can give up its oldest.
  struct Aging {
    Aging(std::uint32_t first_bucket, std::uint32_t buckets, std::size_t slots_per_bucket)
        : records(first_bucket, buckets, slots_per_bucket), by_age(buckets) {}

    Slot oldest(std::uint32_t bucket, std::int64_t step) {
      return by_age.first(records, bucket, step);
    }
    std::int64_t oldest_clock() const {
      return records.size() == 0 ? OldestClocks::kNever : clocks.oldest();
    }
    std::size_t bytes() const;

    RecordSet records;
    OldestClocks clocks;  // Only with a TTL.
    VictimQueues<Order::kByAge> by_age;
    std::vector<Displaced> displaced;
    bool lost_displaced = false;
  };

  // What the victim queues count as, at least, for so many slots.
  struct QueueBytes {
    std::size_t live_by_age, pending_by_age, by_count;

    std::size_t total() const { return live_by_age + pending_by_age + by_count; }
  };
  QueueBytes queue_bytes(std::size_t live_slots, std::size_t pending_slots, bool crowded) const;
  QueueBytes queue_bytes() const {
    return queue_bytes(live().slot_end(), pending().slot_end(), crowded_);
  }
  std::size_t lacking_counter_bytes() const;

  void reserve_expiry(Aging& set);
  void note_clock(Aging& set, std::uint32_t bucket, std::int64_t clock);
  void displace(Aging& set, Slot slot);
  Slot note_change(const Aging& set, Slot slot);
  void note_removal(std::uint32_t bucket, Id id, std::int64_t step);
  void drop(Aging& set, std::uint32_t bucket, Slot slot, std::optional<std::int64_t> step);
  std::int64_t expire_bucket(Aging& set, std::uint32_t bucket, std::int64_t step,
                             std::int64_t cutoff);

  bool expired(const Record& record, std::int64_t clock) const {
    return policy_.ttl && record.last_clock < clock - *policy_.ttl;
  }
  std::size_t quota() const { return policy_.quota.value_or(SIZE_MAX); }
  bool evicts_by_count() const { return policy_.quota && policy_.eviction == Eviction::kLfu; }
  std::size_t pending_limit(std::uint32_t bucket) const;
  std::optional<Id> find_overflow(const Plan& plan) const;
  void touch_known(const Plan& plan, const std::uint32_t* counts, std::uint32_t* totals);
  void note_counts(std::span<const Slot> slots, std::span<std::uint32_t> totals);
  void admit(Plan& plan, const std::uint32_t* counts, Slot* slots, std::uint8_t* outcomes);
  void prefetch_bucket(Plan::Arrivals arrivals) const;
  void admit_bucket(Plan& plan, Plan::Arrivals arrivals, const std::uint32_t* counts, Slot* slots,
                    std::uint8_t* outcomes);
  Slot victim(std::uint32_t bucket, std::int64_t step);
  void keep_pending(std::uint32_t bucket, std::span<const Record> waiting, std::int64_t step);

  // What every step reads comes first, in few cache lines.
  std::uint64_t generation_ = 0;
  std::int64_t watched_ = -1;
  std::int64_t rejected_ = 0;              // Since this object was made.
  bool crowded_ = false;                   // Whether any reserved plan was.
  std::unique_ptr<ChangedSlots> changed_;  // Only for a GPU.
  Policy policy_;
  Aging live_, pending_;
  VictimQueues<Order::kByCount> by_count_;
  std::vector<Counters> counters_;
  RemovalLog removals_;
};

}  // namespace zch
