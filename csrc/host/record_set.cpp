#include "host/record_set.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <new>
#include <stdexcept>
#include <utility>

#include "host/page_pool.hpp"
#include "host/threads.hpp"

namespace zch {
namespace {

constexpr std::size_t kBlock = 512, kLag = 128;
constexpr std::size_t kIdsPerTask = 8192;

// Buckets fill at one pace. Each has its own ladder of sizes, so that they do not all rehash in
// the same step, and so that memory per ID stays level.
std::uint32_t groups_for(std::size_t records, std::uint32_t bucket) {
  double groups = 1.0 + 0.5 * (bucket % 32) / 32;
  while (static_cast<std::uint32_t>(groups) * IdMap::kIdsPerGroup < records) groups *= 1.5;
  return static_cast<std::uint32_t>(groups);
}

std::size_t slot_bytes(std::size_t slots, bool with_clocks, bool with_uncounted) {
  return resident_bytes(slots * sizeof(Id)) + resident_bytes(slots * sizeof(Usage)) +
         (with_clocks + with_uncounted) * resident_bytes(slots * sizeof(std::int64_t));
}

}  // namespace

RecordSet::RecordSet(std::uint32_t first_bucket, std::uint32_t buckets,
                     std::size_t slots_per_bucket)
    : first_bucket_(first_bucket),
      buckets_(buckets),
      arena_(buckets),
      slots_per_bucket_(slots_per_bucket) {
  if (buckets == 0 || buckets > kBuckets || first_bucket > kBuckets - buckets) {
    throw std::invalid_argument("the bucket range is out of range");
  }
  if (slots_per_bucket == 0) return;
  open();
  slot_end_ = buckets * slots_per_bucket;
  reserve_slots(slot_end_);
  for (std::uint32_t b = 0; b < buckets; ++b) lowest_free_.push_back(b * slots_per_bucket);
}

std::size_t RecordSet::slot_end_after(std::size_t inserts) const {
  return std::max(slot_end_, size_ + inserts);
}

// Each bucket's extent and size, and what alignment adds to five small arrays.
std::size_t RecordSet::opening_bytes() const {
  return buckets_ * (sizeof(Extent) + sizeof(std::uint32_t)) + 5 * kArrayUnit;
}

void RecordSet::open() {
  sizes_.reserve(buckets_);
  arena_.open();
}

std::size_t RecordSet::bytes() const {
  return slot_bytes(slot_end_, has_clocks_, has_uncounted_) + resident_bytes(arena_.group_bytes()) +
         (arena_.is_open() ? opening_bytes() : 0) + lowest_free_.size() * sizeof(Slot);
}

std::size_t RecordSet::growth_bound(std::size_t records) const {
  if (records == 0) return 0;
  // A map that fills up is replaced by one half as large again. Over time that costs each record
  // about 25 bytes, before the old maps are reclaimed.
  const std::size_t steady = records * 28;
  // But it comes in jumps: allow for one more, and for three standard deviations of their number.
  const std::size_t jump = 2 * arena_.group_bytes() / buckets_;
  const auto spread = static_cast<std::size_t>(3 * std::sqrt(1.0 * steady * jump));
  const std::size_t jumps = std::min(jump + spread, jump * buckets_);
  // Until the buckets have a few records each, a record may bring its bucket's first group.
  const std::size_t first_groups =
      size_ < 4 * buckets_ ? std::min<std::size_t>(records, buckets_) : 0;
  const bool is_open = arena_.is_open();
  const std::size_t groups = steady + jumps + (first_groups + !is_open) * sizeof(Group);
  return slot_bytes(slot_end_ + records, true, has_uncounted_) -
         slot_bytes(slot_end_, true, has_uncounted_) +
         resident_bytes(arena_.group_bytes() + groups) - resident_bytes(arena_.group_bytes()) +
         (is_open ? 0 : opening_bytes());
}

void RecordSet::keep_clocks() {
  if (!has_clocks_) clock_leads_.reserve(ids_.capacity());
  has_clocks_ = true;
}

void RecordSet::keep_uncounted() {
  if (!has_uncounted_) uncounted_steps_.reserve(ids_.capacity());
  has_uncounted_ = true;
}

Slot RecordSet::find(Id id) const {
  if (size_ == 0) return kNoSlot;
  const IdMap map = arena_.map(std::min(local_bucket(id), buckets_));
  return map.find(hash_of(id), [&](Slot slot) { return ids_[slot] == id; });
}

// In passes, so that cache misses overlap and no branch waits for one: hash and fetch the groups;
// kLag IDs behind, match tags and fetch their IDs; then compare IDs. The few IDs that their first
// match in their home group does not settle are then searched in full.
template <bool kVector>
void RecordSet::find_block(const Id* __restrict ids, std::size_t size, Slot* __restrict slots,
                           std::uint32_t* __restrict buckets) const {
  std::uint64_t hashes[kBlock];
  const Group* homes[kBlock];
  std::uint16_t unsettled[kBlock], passed[kBlock];
  const Id* owners = ids_.data();
  const ProbeHash probe = probe_;
  for (std::size_t i = 0; i < size; ++i) {
    hashes[i] = mix_id(ids[i]);
    buckets[i] = std::min(bucket_of_mixed(hashes[i]) - first_bucket_, buckets_);
  }
  const auto fetch_home = [&](std::size_t i) {
    prefetch_line(homes[i] = &arena_.map(buckets[i]).home(hashes[i] = probe(hashes[i])));
  };
  const auto match = [&](std::size_t i) {
    const unsigned cells = homes[i]->match<kVector>(IdMap::tag_of(hashes[i]));
    const Slot slot = homes[i]->slots[std::countr_zero(cells | 1u << (Group::kCells - 1))];
    const Slot none = -Slot{cells == 0};  // All ones, as kNoSlot is.
    slots[i] = slot | none;
    passed[i] = homes[i]->may_have_passed(hashes[i]);
    prefetch_line(owners + (slot & ~none));
  };
  const std::size_t lag = std::min(kLag, size);
  for (std::size_t i = 0; i < lag; ++i) fetch_home(i);
  for (std::size_t i = lag; i < size; ++i) fetch_home(i), match(i - lag);
  for (std::size_t i = size - lag; i < size; ++i) match(i);

  std::size_t kept = 0;
  for (std::size_t i = 0; i < size; ++i) {
    const Slot none = slots[i] >> 31;
    unsettled[kept] = i;
    kept += (none & passed[i]) | (~none & (owners[slots[i] & ~none] != ids[i]));
  }
  for (std::size_t i : std::span(unsettled, kept)) prefetch_line(homes[i] + 1);
  for (std::size_t i : std::span(unsettled, kept)) {
    const auto fetch = [&](Slot slot) { return prefetch_line(owners + slot), false; };
    arena_.map(buckets[i]).find<kVector>(hashes[i], fetch);
  }
  for (std::size_t i : std::span(unsettled, kept)) {
    const auto owns = [&](Slot slot) { return owners[slot] == ids[i]; };
    slots[i] = arena_.map(buckets[i]).find<kVector>(hashes[i], owns);
  }
}

template <class Finish>
void RecordSet::find_blocks(std::span<const Id> ids, const Finish& finish) const {
  const bool portable = simd_level() == Simd::kPortable;
  const auto task = [&](std::size_t begin, std::size_t end) {
    for (std::size_t at = begin; at < end; at += kBlock) {
      const std::size_t size = std::min(kBlock, end - at);
      Slot slots[kBlock];
      std::uint32_t buckets[kBlock];
      if (portable) {
        find_block<false>(&ids[at], size, slots, buckets);
      } else {
        vectorized([&] { find_block<true>(&ids[at], size, slots, buckets); });
      }
      vectorized([&] { finish(at, size, slots, buckets); });
    }
  };
  parallel_for(ids.size(), kIdsPerTask, task);
}

void RecordSet::find(std::span<const Id> ids, Slot* out) const {
  if (size_ == 0) {  // It may have no array of IDs yet.
    std::fill_n(out, ids.size(), kNoSlot);
    return;
  }
  find_blocks(ids, [=](std::size_t at, std::size_t size, const Slot* slots, const std::uint32_t*) {
    std::copy_n(slots, size, out + at);
  });
}

std::size_t RecordSet::find_aligned(std::span<const Id> ids, std::int64_t* out) const {
  if (slots_per_bucket_ == 0) throw std::invalid_argument("the slots are not aligned");
  std::atomic<std::size_t> total{0};
  find_blocks(
      ids, [&](std::size_t at, std::size_t size, const Slot* slots, const std::uint32_t* buckets) {
        const std::uint32_t stride = slots_per_bucket_;
        std::int64_t* __restrict to = out + at;
        std::uint32_t missing = 0;
        for (std::size_t i = 0; i < size; ++i) {
          const std::uint32_t none = slots[i] == kNoSlot;
          // kNoSlot is -1, so this is the slot before the next bucket's first.
          to[i] = slots[i] + none * (buckets[i] + 1) * stride;
          missing += none;
        }
        total += missing;
      });
  return total;
}

void RecordSet::reserve_bucket(std::uint32_t bucket, std::size_t records) {
  if (records > capacity(bucket)) rebuild(bucket, records);
}

void RecordSet::trim_bucket(std::uint32_t bucket, std::size_t records) {
  records = std::max(records, size(bucket));
  if (capacity(bucket) > 8 * records + 64) rebuild(bucket, 2 * records);
}

void RecordSet::rebuild(std::uint32_t bucket, std::size_t records) {
  open();
  arena_.replace(bucket, groups_for(records, first_bucket_ + bucket), [&](IdMap map) {
    scan(bucket, [&](Slot slot, const Record& record) { map.insert(hash_of(record.id), slot); });
  });
}

void RecordSet::reserve_slots(std::size_t slot_end) {
  if (slot_end > std::numeric_limits<Slot>::max()) throw std::bad_alloc();
  ids_.reserve(slot_end);
  usage_.reserve(slot_end);
  if (has_clocks_) clock_leads_.reserve(slot_end);
  if (has_uncounted_) uncounted_steps_.reserve(slot_end);
}

Slot RecordSet::take_slot(std::uint32_t bucket) {
  if (slots_per_bucket_ > 0) {
    while (usage_[lowest_free_[bucket]].count != 0) ++lowest_free_[bucket];
    return lowest_free_[bucket];
  }
  if (free_list_ == kNoSlot) {
    reserve_slots(slot_end_ + 1);
    return slot_end_++;
  }
  const Slot slot = free_list_;
  free_list_ = ids_[slot];
  return slot;
}

Slot RecordSet::insert(std::uint32_t bucket, const Record& record) {
  const Slot slot = take_slot(bucket);
  insert_at(bucket, slot, record);
  return slot;
}

void RecordSet::insert_at(std::uint32_t bucket, Slot slot, const Record& record) {
  reserve_bucket(bucket, size(bucket) + 1);
  if (record.last_clock != record.last_step) keep_clocks();
  ids_[slot] = record.id;
  touch(slot, record.last_step, record.last_clock, record.count);
  arena_.map(bucket).insert(hash_of(record.id), slot);
  ++size_, ++sizes_[bucket];
}

void RecordSet::erase(std::uint32_t bucket, Slot slot) {
  arena_.map(bucket).erase(hash_of(ids_[slot]), slot);
  ids_[slot] = 0;
  usage_[slot] = {};
  if (has_clocks_) clock_leads_[slot] = 0;
  if (has_uncounted_) uncounted_steps_[slot] = 0;
  --size_, --sizes_[bucket];
  if (slots_per_bucket_ > 0) {
    lowest_free_[bucket] = std::min(lowest_free_[bucket], slot);
  } else {
    ids_[slot] = free_list_;
    free_list_ = slot;
  }
}

bool RecordSet::compact() noexcept {
  if (free_slots() == 0) return false;
  given_back_ += free_slots();
  const bool shrinks_maps = 3 * given_back_ > size_;
  for_moves([&](Slot from, Slot to) {
    const Id id = ids_[to] = ids_[from];
    // A slot past the end must be zeros, as an insert adds to its count.
    usage_[to] = usage_[from], usage_[from] = {};
    if (has_clocks_) clock_leads_[to] = std::exchange(clock_leads_[from], 0);
    if (has_uncounted_) uncounted_steps_[to] = std::exchange(uncounted_steps_[from], 0);
    if (shrinks_maps) return;
    IdMap map = arena_.map(local_bucket(id));
    map.erase(hash_of(id), from), map.insert(hash_of(id), to);
  });
  slot_end_ = size_, free_list_ = kNoSlot;
  ids_.shrink(size_), usage_.shrink(size_), clock_leads_.shrink(size_);
  uncounted_steps_.shrink(size_);
  if (shrinks_maps) shrink_maps();
  return shrinks_maps;
}

// In place, from the records, which fill the first slots.
void RecordSet::shrink_maps() noexcept {
  constexpr std::size_t kAhead = 16;
  given_back_ = 0;
  arena_.reset(
      [&](std::uint32_t b) { return size(b) > 0 ? groups_for(size(b), first_bucket_ + b) : 0; });
  for (std::size_t slot = 0; slot < size_; ++slot) {
    if (slot + kAhead < size_)
      prefetch_home(local_bucket(ids_[slot + kAhead]), ids_[slot + kAhead]);
    arena_.map(local_bucket(ids_[slot])).insert(hash_of(ids_[slot]), slot);
  }
}

void RecordSet::check_range(std::uint32_t first, std::uint32_t last) const {
  if (first > last || last > buckets_) throw std::invalid_argument("not this shard's buckets");
}

// Calls visit(bucket, slot), in no fixed order.
template <class Visit>
void RecordSet::for_touched_after(std::span<const std::int64_t> steps, const Visit& visit) const {
  if (steps.size() != buckets_) throw std::invalid_argument("there must be a step per bucket");
  // A pass along all slots is about so many times faster, per record, than a visit by bucket.
  constexpr std::size_t kPassSpeedup = 8;
  std::size_t candidates = 0;
  for (std::uint32_t b = 0; b < buckets_; ++b) candidates += steps[b] == kNoStep ? 0 : size(b);
  if (candidates * kPassSpeedup < slot_end_) {
    for (std::uint32_t b = 0; b < buckets_; ++b) {
      if (steps[b] == kNoStep) continue;
      scan(b, [&](Slot slot, const Record&) {
        if (last_change(slot) > steps[b]) visit(b, slot);
      });
    }
    return;
  }
  const std::int64_t earliest = std::ranges::min(steps);
  for (std::size_t slot = 0; slot < slot_end_; ++slot) {
    if (last_change(slot) <= earliest || usage_[slot].count == 0) continue;
    const std::uint32_t bucket = local_bucket(ids_[slot]);
    if (last_change(slot) > steps[bucket]) visit(bucket, slot);
  }
}

void RecordSet::count_touched_after(std::span<const std::int64_t> steps,
                                    std::int64_t* counts) const {
  std::fill_n(counts, buckets_, 0);
  for_touched_after(steps, [&](std::uint32_t bucket, Slot) { ++counts[bucket]; });
}

std::vector<Slot> RecordSet::touched_after(std::span<const std::int64_t> steps) const {
  std::vector<std::vector<std::pair<Id, Slot>>> by_bucket(buckets_);
  for_touched_after(steps, [&](std::uint32_t bucket, Slot slot) {
    by_bucket[bucket].emplace_back(ids_[slot], slot);
  });
  std::vector<Slot> slots;
  for (auto& entries : by_bucket) {
    std::ranges::sort(entries);
    for (const auto& entry : std::exchange(entries, {})) slots.push_back(entry.second);
  }
  return slots;
}

std::vector<Slot> RecordSet::sorted_slots(std::uint32_t first, std::uint32_t last) const {
  check_range(first, last);
  std::vector<Slot> slots;
  std::vector<std::pair<Id, Slot>> entries;
  for (std::uint32_t bucket = first; bucket < last; ++bucket) {
    entries.clear();
    scan(bucket, [&](Slot slot, const Record& record) { entries.emplace_back(record.id, slot); });
    std::ranges::sort(entries);
    for (const auto& entry : entries) slots.push_back(entry.second);
  }
  return slots;
}

}  // namespace zch
