// The records of a range of buckets, without their rows: one IdMap per bucket over slot arrays.
// Const calls may overlap each other; the others need the set to themselves.
#pragma once

#include <span>
#include <stdexcept>
#include <vector>

#include "host/group_arena.hpp"
#include "host/memory.hpp"
#include "host/probe_hash.hpp"

namespace zch {

struct Record {
  Id id;
  std::int64_t last_step;
  std::int64_t last_clock;
  std::uint32_t count;  // Saturates. Zero marks a free slot.
};

inline std::uint32_t saturating_add(std::uint32_t a, std::uint32_t b) {
  return std::min<std::uint64_t>(std::uint64_t{a} + b, UINT32_MAX);
}

// What each touch changes. The IDs lie apart, so that those that searches read fit the cache.
#pragma pack(push, 4)
struct Usage {
  std::int64_t last_step;
  std::uint32_t count;
};
#pragma pack(pop)

class RecordSet {
 public:
  // As a bucket's entry in `steps` below, it asks for none of its records.
  static constexpr std::int64_t kNoStep = INT64_MAX;

  // With `slots_per_bucket`, each bucket has that many consecutive slots and fills the lowest
  // free one. With 0, all buckets share one dense array that grows.
  RecordSet(std::uint32_t first_bucket, std::uint32_t buckets, std::size_t slots_per_bucket);

  // Buckets are numbered from the set's first. An ID of another shard gives buckets() or more.
  std::uint32_t buckets() const { return buckets_; }
  std::uint32_t local_bucket(Id id) const { return bucket_of(id) - first_bucket_; }
  // The same, for an ID that must be of this shard.
  std::uint32_t own_bucket(Id id) const {
    const std::uint32_t bucket = local_bucket(id);
    if (bucket >= buckets_) throw std::invalid_argument("an ID belongs to another shard");
    return bucket;
  }

  std::size_t size() const { return size_; }
  std::size_t size(std::uint32_t bucket) const { return size_ == 0 ? 0 : sizes_[bucket]; }
  // Every slot in use is below this.
  std::size_t slot_end() const { return slot_end_; }
  // The same, at most, after `inserts` more records.
  std::size_t slot_end_after(std::size_t inserts) const;
  // Those below slot_end() that `compact` would give back.
  std::size_t free_slots() const { return slots_per_bucket_ > 0 ? 0 : slot_end_ - size_; }
  // Apart from the object itself, which is all that a set has until its first reservation.
  std::size_t bytes() const;
  // An upper estimate of what so many more records add to bytes().
  std::size_t growth_bound(std::size_t records) const;

  Record operator[](Slot slot) const {
    const std::int64_t step = usage_[slot].last_step;
    return {ids_[slot], step, has_clocks_ ? step + clock_leads_[slot] : step, usage_[slot].count};
  }

  // Until this call, every record's last clock is its last step, and takes no memory.
  void keep_clocks();
  // What that call would add to bytes().
  std::size_t clock_bytes() const {
    return has_clocks_ ? 0 : resident_bytes(slot_end_ * sizeof(std::int64_t));
  }

  // Returns the new count. A clock other than the step needs keep_clocks().
  std::uint32_t touch(Slot slot, std::int64_t step, std::int64_t clock, std::uint32_t count) {
    if (has_clocks_) clock_leads_[slot] = clock - step;
    usage_[slot] = {step, saturating_add(usage_[slot].count, count)};
    return usage_[slot].count;
  }

  // An uncounted update changes a row and not its record, so deltas and snapshots go by this step.
  // No checkpoint has it, as no delta reaches back past a load.
  std::int64_t last_change(Slot slot) const {
    const std::int64_t counted = usage_[slot].last_step;  // A reference to it would be misaligned.
    return has_uncounted_ ? std::max(counted, uncounted_steps_[slot]) : counted;
  }
  // `note_uncounted` needs this call, before which its steps take no memory.
  void keep_uncounted();
  // What that call would add to bytes(), with so many slots.
  std::size_t uncounted_bytes(std::size_t slots) const {
    return has_uncounted_ ? 0 : resident_bytes(slots * sizeof(std::int64_t));
  }
  void note_uncounted(Slot slot, std::int64_t step) { uncounted_steps_[slot] = step; }

  Slot find(Id id) const;
  void find(std::span<const Id> ids, Slot* slots) const;
  // With slots per bucket, and for this shard's IDs: each one's slot, or else its bucket's last.
  // Returns how many got that.
  std::size_t find_aligned(std::span<const Id> ids, std::int64_t* out) const;

  // After both reservations, inserts up to those sizes allocate nothing.
  void reserve_bucket(std::uint32_t bucket, std::size_t records);
  // Shrinks a map that is mostly empty at that size, as a scan costs what the map does.
  void trim_bucket(std::uint32_t bucket, std::size_t records);
  void reserve_slots(std::size_t slot_end);

  // The ID is absent, and belongs to `bucket`.
  Slot insert(std::uint32_t bucket, const Record& record);
  void insert_at(std::uint32_t bucket, Slot slot, const Record& record);
  void erase(std::uint32_t bucket, Slot slot);
  void prefetch_home(std::uint32_t bucket, Id id) const {
    if (size_ > 0) prefetch_line(&arena_.map(bucket).home(hash_of(id)));
  }

  // Calls move(from, to) for each record that `compact` will move. Each `to` is a free slot, so
  // rows can be copied first, and nothing is lost if that stops halfway.
  template <class Move>
  void for_moves(const Move& move) const {
    Slot from = size_;
    for (Slot to = free_list_, next; to != kNoSlot; to = next) {
      next = ids_[to];
      if (std::size_t(to) >= size_) continue;
      while (usage_[from].count == 0) ++from;
      move(from++, to);
    }
  }
  // Moves the last records into the free slots, and gives back the memory past them. Once enough
  // have left to pay for it, the maps shrink too. Returns whether they did.
  bool compact() noexcept;

  // Calls visit(slot, record) for a bucket's records, in no fixed order. It may erase that record.
  template <class Visit>
  void scan(std::uint32_t bucket, const Visit& visit) const {
    if (size_ == 0) return;
    constexpr std::size_t kLookAhead = 32;
    Slot waiting[kLookAhead];
    std::size_t met = 0;
    arena_.map(bucket).for_each([&](Slot slot) {
      Slot& cell = waiting[met % kLookAhead];
      if (met++ >= kLookAhead) visit(cell, (*this)[cell]);
      prefetch(cell = slot);
    });
    for (std::size_t i = 0; i < std::min(met, kLookAhead); ++i) {
      visit(waiting[i], (*this)[waiting[i]]);
    }
  }

  void prefetch(Slot slot) const {
    prefetch_line(&ids_[slot]);
    prefetch_usage(slot);
  }

  void prefetch_usage(Slot slot) const {
    // It may lie across two cache lines.
    prefetch_line(&usage_[slot]);
    prefetch_line(reinterpret_cast<const char*>(&usage_[slot] + 1) - 1);
    if (has_clocks_) prefetch_line(&clock_leads_[slot]);
  }

  // The slots of buckets [first, last), by bucket and then by ID.
  std::vector<Slot> sorted_slots(std::uint32_t first, std::uint32_t last) const;
  // The same order, of the records last changed after their bucket's entry in `steps`.
  std::vector<Slot> touched_after(std::span<const std::int64_t> steps) const;
  // Writes how many of those each bucket has.
  void count_touched_after(std::span<const std::int64_t> steps, std::int64_t* counts) const;
  void check_range(std::uint32_t first, std::uint32_t last) const;

 private:
  std::uint64_t hash_of(Id id) const { return probe_(mix_id(id)); }
  std::size_t capacity(std::uint32_t bucket) const {
    return arena_.is_open() ? arena_.map(bucket).capacity() : 0;
  }
  std::size_t opening_bytes() const;
  void open();
  void rebuild(std::uint32_t bucket, std::size_t records);
  void shrink_maps() noexcept;
  Slot take_slot(std::uint32_t bucket);
  template <class Visit>
  void for_touched_after(std::span<const std::int64_t> steps, const Visit& visit) const;
  template <bool kVector>
  void find_block(const Id* ids, std::size_t size, Slot* slots, std::uint32_t* buckets) const;
  // Calls finish(offset, size, slots, buckets) for each block of IDs.
  template <class Finish>
  void find_blocks(std::span<const Id> ids, const Finish& finish) const;

  // What a step on known IDs reads comes first, in few cache lines.
  std::size_t size_ = 0, slot_end_ = 0;
  std::uint32_t first_bucket_, buckets_;
  bool has_clocks_ = false, has_uncounted_ = false;
  ProbeHash probe_ = ProbeHash::of_process();
  PageArray<Id> ids_;
  PageArray<Usage> usage_;
  GroupArena arena_;                     // Other shards' IDs search its last map, which is empty.
  PageArray<std::int64_t> clock_leads_;  // Last clock less last step, so untouched zeros are right.
  PageArray<std::int64_t> uncounted_steps_;
  PageArray<std::uint32_t> sizes_;  // Per bucket.
  std::size_t slots_per_bucket_;
  std::size_t given_back_ = 0;     // Slots, since the maps last shrank.
  Slot free_list_ = kNoSlot;       // Dense layout: free records chain through `ids_`.
  std::vector<Slot> lowest_free_;  // Per-bucket layout: no slot below is free.
};

}  // namespace zch
