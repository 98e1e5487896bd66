// Who leaves a bucket next.
//
// Keeping every record in order would tax each touch. Instead, when a victim is needed and none
// is listed, one scan lists the bucket's lowest part. An entry is a copy of the record's key, and
// is skipped if the record has changed since. Each entry is spent on an eviction or made stale by
// a touch, so the scan's cost is amortised over those.
//
// Invariant: every unprotected record with a key up to `bound_` has a current entry. A touch
// raises a key past any bound by age, but not by count: there `note` must follow each touch.
//
// A commit must not fail, so a queue that gets no memory is left empty, which is always right.
// Each victim then costs a scan.
#pragma once

#include <algorithm>
#include <compare>
#include <functional>
#include <new>
#include <vector>

#include "host/per_bucket.hpp"
#include "host/record_set.hpp"

namespace zch {

enum class Order { kByAge, kByCount };

template <Order kOrder>
class VictimQueue {
 public:
  // The lowest listed record, or kNoSlot if the queue needs a refill.
  Slot first(const RecordSet& records) {
    while (!listed_.empty() || !noted_.empty()) {
      const bool from_noted =
          listed_.empty() || (!noted_.empty() && noted_.front() < listed_.back());
      const Entry& entry = from_noted ? noted_.front() : listed_.back();
      const Record record = records[entry.slot];
      if (record.count != 0 && record.id == entry.id && record.last_step == entry.last_step) {
        return entry.slot;
      }
      if (from_noted) {
        std::ranges::pop_heap(noted_, std::greater{});
        noted_.pop_back();
      } else {
        listed_.pop_back();
      }
    }
    return kNoSlot;
  }

  // Lists the lowest of the records last touched before `step`.
  void refill(const RecordSet& records, std::uint32_t bucket, std::int64_t step) {
    std::vector<Entry> all;
    all.reserve(records.size(bucket));
    records.scan(bucket, [&](Slot slot, const Record& record) {
      if (record.last_step < step) all.push_back(entry_of(slot, record));
    });
    if (all.empty()) return;
    // From an eighth to a quarter, by bucket, so that they run out in different steps.
    const std::size_t share = records.size(bucket) * (32 + bucket % 32) / 256 + kLeast;
    const auto end = all.begin() + std::min(share, all.size());
    std::nth_element(all.begin(), end - 1, all.end());
    listed_ = std::vector(all.begin(), end);  // Anew, as the bucket may have shrunk.
    std::ranges::sort(listed_, std::greater{});
    bound_ = listed_.front();
  }

  // What `refill` and then `first` would give, without a list.
  static Slot lowest(const RecordSet& records, std::uint32_t bucket, std::int64_t step) {
    Entry least{0, 0, 0, kNoSlot};
    records.scan(bucket, [&](Slot slot, const Record& record) {
      const Entry entry = entry_of(slot, record);
      if (record.last_step < step && (least.slot == kNoSlot || entry < least)) least = entry;
    });
    return least.slot;
  }

  // After a compaction that left some records. Slot 0 makes an entry stale, as another ID has it.
  void follow_moves(const RecordSet& records) {
    for (auto* entries : {&listed_, &noted_}) {
      for (Entry& entry : *entries) {
        if (std::size_t(entry.slot) < records.slot_end()) continue;
        entry.slot = std::max(records.find(entry.id), Slot{0});
      }
    }
  }

  // Fetches what evicting `count` victims is likely to touch.
  void prefetch(const RecordSet& records, std::uint32_t bucket, std::size_t count) const {
    for (const Entry& entry : std::span(listed_).last(std::min(count, listed_.size()))) {
      records.prefetch(entry.slot);
      records.prefetch_home(bucket, entry.id);
    }
  }

  // A record touched since the last scan needs no `note` if its count is this or more.
  std::uint32_t bound_count() const { return bound_.count; }

  // Call it after the step's last eviction, as the record is protected until then.
  void note(const RecordSet& records, std::uint32_t bucket, Slot slot) {
    if (listed_.empty() && noted_.empty()) return;  // The next scan will see it.
    const Entry entry = entry_of(slot, records[slot]);
    if (bound_ < entry) return;
    if (noted_.size() > records.size(bucket) / 2 + kLeast) {
      *this = {};  // Mostly stale by now.
      return;
    }
    noted_.push_back(entry);
    std::ranges::push_heap(noted_, std::greater{});
  }

  std::size_t bytes() const { return (listed_.capacity() + noted_.capacity()) * sizeof(Entry); }
  // What the refills of so many queues list, at most.
  static std::size_t bytes_for(std::size_t records, std::size_t queues) {
    return std::min(records, records / 4 + queues * kLeast) * sizeof(Entry);
  }

 private:
  static constexpr std::size_t kLeast = 16;

  struct Entry {
    std::int64_t last_step;
    Id id;
    std::uint32_t count;
    Slot slot;

    bool operator==(const Entry&) const = default;
    std::strong_ordering operator<=>(const Entry& other) const {
      if (kOrder == Order::kByCount && count != other.count) return count <=> other.count;
      return last_step != other.last_step ? last_step <=> other.last_step : id <=> other.id;
    }
  };

  static Entry entry_of(Slot slot, const Record& record) {
    return {record.last_step, record.id, record.count, slot};
  }

  std::vector<Entry> listed_;  // From the last scan; the lowest is last.
  std::vector<Entry> noted_;   // A min-heap of what fell below the bound since.
  Entry bound_{};
};

// The queues of a range of buckets. A bucket has none until it needs a victim.
template <Order kOrder>
class VictimQueues {
 public:
  explicit VictimQueues(std::uint32_t buckets) : queues_(buckets) {}

  // The lowest record last touched before `step`, or kNoSlot. It stays first until it changes.
  Slot first(const RecordSet& records, std::uint32_t bucket, std::int64_t step) noexcept {
    const Slot slot = first_listed(records, bucket, step);
    return slot != kNoSlot ? slot : Queue::lowest(records, bucket, step);
  }

  // The same, but also kNoSlot if there is no memory for the queue.
  Slot first_listed(const RecordSet& records, std::uint32_t bucket, std::int64_t step) noexcept {
    try {
      if (const Slot slot = queues_[bucket].first(records); slot != kNoSlot) return slot;
      change(bucket, [&](Queue& queue) { queue.refill(records, bucket, step); });
    } catch (const std::bad_alloc&) {
      return kNoSlot;
    }
    if constexpr (kOrder == Order::kByCount) update_bound_count(bucket);
    return queues_[bucket].first(records);
  }

  void prefetch(const RecordSet& records, std::uint32_t bucket, std::size_t count) const {
    if (const Queue* queue = queues_.find(bucket)) queue->prefetch(records, bucket, count);
  }

  // At least the bound_count() of every queue.
  std::uint32_t bound_count() const { return bound_count_; }

  void note(const RecordSet& records, std::uint32_t bucket, Slot slot) noexcept {
    try {
      change(bucket, [&](Queue& queue) { queue.note(records, bucket, slot); });
    } catch (const std::bad_alloc&) {
      forget(bucket);
    }
  }

  // For a bucket that gained a record which may be below its bound.
  void forget(std::uint32_t bucket) {
    change(bucket, [](Queue& queue) { queue = {}; });
  }

  void forget_all() { *this = VictimQueues(queues_.buckets()); }

  void follow_moves(const RecordSet& records) {
    for (Queue& queue : queues_.values()) queue.follow_moves(records);
  }

  std::size_t bytes() const { return queues_.bytes() + entry_bytes_; }
  // What bytes() comes to for so many records, apart from what `note` adds.
  std::size_t bytes_for(std::size_t records) const {
    const std::size_t queues = std::min<std::size_t>(records, queues_.buckets());
    return queues_.bytes_for(queues) + Queue::bytes_for(records, queues);
  }

 private:
  using Queue = VictimQueue<kOrder>;

  // Calls edit(queue) if the bucket has one, and keeps count of its memory.
  template <class Edit>
  void change(std::uint32_t bucket, const Edit& edit) {
    if (!queues_.find(bucket)) return;
    Queue& queue = queues_[bucket];
    const std::size_t before = queue.bytes();
    edit(queue);
    entry_bytes_ += queue.bytes() - before;
  }

  // Bounds also fall. One pass over the queues for as many refills is enough to follow them.
  void update_bound_count(std::uint32_t refilled) {
    bound_count_ = std::max(bound_count_, queues_[refilled].bound_count());
    if (++refills_ < queues_.values().size()) return;
    refills_ = bound_count_ = 0;
    for (const Queue& queue : queues_.values()) {
      bound_count_ = std::max(bound_count_, queue.bound_count());
    }
  }

  PerBucket<Queue> queues_;
  std::size_t entry_bytes_ = 0;
  std::uint32_t bound_count_ = 0, refills_ = 0;
};

}  // namespace zch
