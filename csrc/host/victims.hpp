// Who leaves a bucket next.
//
// Keeping every record in order would tax each touch. Instead, when a victim is needed and none
// is listed, one scan lists the bucket's lowest part. An entry is a copy of the record's key, and
// is skipped if the record has changed since. Each entry is spent on an eviction or made stale by
// a touch, so the scan's cost is amortised over those.
//
// Invariant: every unprotected record with a key up to `bound_` has a current entry. A touch
// raises a key past any bound by age, but not by count: there `note` must follow each touch.
#pragma once

#include <algorithm>
#include <compare>
#include <functional>
#include <vector>

#include "host/record_set.hpp"

namespace zch {

enum class Order { kByAge, kByCount };

template <Order kOrder>
class VictimQueue {
 public:
  // The lowest record last touched before `step`, or kNoSlot. It stays first until it changes.
  Slot first(const RecordSet& records, std::uint32_t bucket, std::int64_t step) {
    for (;;) {
      if (listed_.empty() && noted_.empty() && !refill(records, bucket, step)) return kNoSlot;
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

  bool refill(const RecordSet& records, std::uint32_t bucket, std::int64_t step) {
    std::vector<Entry> all;
    all.reserve(records.size(bucket));
    records.scan(bucket, [&](Slot slot, const Record& record) {
      if (record.last_step < step) all.push_back(entry_of(slot, record));
    });
    if (all.empty()) return false;
    // From an eighth to a quarter, by bucket, so that they run out in different steps.
    const std::size_t share = records.size(bucket) * (32 + bucket % 32) / 256 + kLeast;
    const auto end = all.begin() + std::min(share, all.size());
    std::nth_element(all.begin(), end - 1, all.end());
    listed_ = std::vector(all.begin(), end);  // Anew, as the bucket may have shrunk.
    std::ranges::sort(listed_, std::greater{});
    bound_ = listed_.front();
    return true;
  }

  std::vector<Entry> listed_;  // From the last scan; the lowest is last.
  std::vector<Entry> noted_;   // A min-heap of what fell below the bound since.
  Entry bound_{};
};

}  // namespace zch
