#include "host/table_index.hpp"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <utility>

#include "host/reduce.hpp"
#include "host/threads.hpp"

namespace zch {
namespace {

constexpr std::size_t kLookAhead = 32;
constexpr std::size_t kIdsPerTask = 8192;

}  // namespace

std::size_t TableIndex::Aging::bytes() const {
  return records.bytes() + clocks.bytes() + displaced.capacity() * sizeof(Displaced);
}

// Before the set's first insert, as any later step may expire records without naming the table.
void TableIndex::reserve_expiry(Aging& set) {
  if (!policy_.ttl) return;
  set.clocks.reserve(set.records.buckets());
  counters();
}

// Every insert needs this, or its record may never expire. A touch does not, as it raises a clock.
void TableIndex::note_clock(Aging& set, std::uint32_t bucket, std::int64_t clock) {
  if (!policy_.ttl) return;
  if (set.records.size() == 0) set.clocks.clear();  // Removals leave the bounds as they were.
  set.clocks.lower(bucket, clock);
}

void TableIndex::displace(Aging& set, Slot slot) {
  if (watched_ < 0 || set.lost_displaced) return;
  const std::int64_t last_change = set.records.last_change(slot);
  try {
    if (last_change <= watched_) set.displaced.push_back({set.records[slot], slot, last_change});
  } catch (const std::bad_alloc&) {
    set.lost_displaced = true;
  }
}

std::vector<Displaced> TableIndex::take_displaced(bool pending) {
  Aging& set = pending ? pending_ : live_;
  std::vector<Displaced> displaced = std::exchange(set.displaced, {});
  if (std::exchange(set.lost_displaced, false)) throw std::bad_alloc();
  return displaced;
}

Slot TableIndex::note_change(const Aging& set, Slot slot) {
  if (changed_ && &set == &live_) changed_->note(slot);
  return slot;
}

void TableIndex::list_changed_slots() {
  if (!changed_) changed_ = std::make_unique<ChangedSlots>();
  changed_->note_all_below(live().slot_end());
}

std::size_t TableIndex::take_changed_slots(std::int64_t table, std::span<SlotChange> out) noexcept {
  if (!changed_) return 0;
  std::size_t taken = 0;
  changed_->take(out.size(), [&](Slot slot) {
    const Record record = std::size_t(slot) < live().slot_end() ? live()[slot] : Record{};
    out[taken++] = {table, slot, record.id, record.count > 0};
  });
  return taken;
}

void TableIndex::note_removal(std::uint32_t bucket, Id id, std::int64_t step) {
  if (policy_.aligned_slots) return;  // Their owner saves them whole.
  removals_.note(bucket, id, step, live().size(bucket) + pending().size(bucket));
}

void TableIndex::drop(Aging& set, std::uint32_t bucket, Slot slot,
                      std::optional<std::int64_t> step) {
  displace(set, slot);
  if (step) note_removal(bucket, set.records[slot].id, *step);
  set.records.erase(bucket, note_change(set, slot));
}

std::vector<Id> TableIndex::removed_since(std::uint32_t first, std::uint32_t last,
                                          std::int64_t step) const {
  live().check_range(first, last);
  std::vector<Id> ids;
  for (std::uint32_t bucket = first; bucket < last; ++bucket) {
    if (!removals_.reaches(bucket, step)) continue;
    const std::size_t start = ids.size();
    removals_.since(bucket, step, [&](Id id) {
      if (live().find(id) == kNoSlot && pending().find(id) == kNoSlot) ids.push_back(id);
    });
    std::sort(ids.begin() + start, ids.end());
    ids.erase(std::unique(ids.begin() + start, ids.end()), ids.end());
  }
  return ids;
}

// Returns the oldest clock that is left. The clock never decreases, so the oldest record by step
// is also the oldest by clock.
std::int64_t TableIndex::expire_bucket(Aging& set, std::uint32_t bucket, std::int64_t step,
                                       std::int64_t cutoff) {
  const auto drop_expired = [&](Slot slot) {
    if (&set == &live_) ++counters_[bucket][kExpired];
    drop(set, bucket, slot, step);
  };
  while (set.records.size(bucket) > 0) {
    const Slot slot = set.by_age.first_listed(set.records, bucket, step);
    if (slot == kNoSlot) break;
    if (set.records[slot].last_clock >= cutoff) return set.records[slot].last_clock;
    drop_expired(slot);
  }
  // Only records of this step are left, unless there was no memory for the queue.
  std::int64_t oldest = OldestClocks::kNever;
  set.records.scan(bucket, [&](Slot slot, const Record& record) {
    if (record.last_clock < cutoff) return drop_expired(slot);
    oldest = std::min(oldest, record.last_clock);
  });
  return oldest;
}

TableIndex::TableIndex(std::uint32_t first_bucket, std::uint32_t buckets, const Policy& policy)
    : policy_(policy),
      live_(first_bucket, buckets, policy.aligned_slots ? policy.quota.value() + 1 : 0),
      pending_(first_bucket, buckets, 0),
      by_count_(buckets),
      removals_(buckets) {}

std::span<TableIndex::Counters> TableIndex::counters() {
  if (counters_.empty()) counters_.resize(live().buckets());
  return counters_;
}

TableIndex::QueueBytes TableIndex::queue_bytes(std::size_t live_slots, std::size_t pending_slots,
                                               bool crowded) const {
  const bool by_age = policy_.ttl || (crowded && policy_.eviction == Eviction::kLru);
  return {by_age ? live_.by_age.bytes_for(live_slots) : 0,
          policy_.ttl ? pending_.by_age.bytes_for(pending_slots) : 0,
          crowded && evicts_by_count() ? by_count_.bytes_for(live_slots) : 0};
}

std::size_t TableIndex::lacking_counter_bytes() const {
  return (live().buckets() - counters_.size()) * sizeof(Counters);
}

std::size_t TableIndex::bytes() const {
  const std::size_t queues = live_.by_age.bytes() + pending_.by_age.bytes() + by_count_.bytes();
  return sizeof(*this) + live_.bytes() + pending_.bytes() +
         std::max(queues, queue_bytes().total()) + counters_.size() * sizeof(Counters) +
         removals_.bytes();
}

std::size_t TableIndex::growth_bound(std::size_t rows, std::size_t pending) const {
  const auto of_set = [&](const Aging& set, std::size_t records) {
    const bool needs_clocks = records > 0 && policy_.ttl && set.clocks.bytes() == 0;
    return set.records.growth_bound(records) +
           (needs_clocks ? OldestClocks::bytes_for(live().buckets()) : 0);
  };
  if (rows + pending == 0) return 0;
  const QueueBytes queues =
      queue_bytes(live().slot_end() + rows, pending_.records.slot_end() + pending, crowded_);
  return of_set(live_, rows) + of_set(pending_, pending) + queues.total() - queue_bytes().total() +
         (policy_.ttl ? lacking_counter_bytes() : 0);
}

std::size_t TableIndex::pending_limit(std::uint32_t bucket) const {
  return 4096 + 4 * policy_.quota.value_or(live().size(bucket));
}

Plan TableIndex::plan(std::span<const Id> ids, std::int64_t step, std::int64_t clock, bool forced,
                      const Slot* found, const std::uint32_t* counts) const {
  Plan plan;
  plan.step = step, plan.clock = clock, plan.forced = forced, plan.generation = generation_;
  if (found) {
    plan.slots.assign(found, found + ids.size());
    if (!all_within(plan.slots, kNoSlot, live().slot_end())) {
      throw std::invalid_argument("a slot is out of range");
    }
  } else {
    plan.slots.resize(ids.size());
    live().find(ids, plan.slots.data());
  }
  if (clock != step) plan.clock_bytes = live().clock_bytes() + pending().clock_bytes();
  if (clock >= next_expiry()) {
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (i + kLookAhead < ids.size() && plan.slots[i + kLookAhead] != kNoSlot) {
        live().prefetch_usage(plan.slots[i + kLookAhead]);
      }
      Slot& slot = plan.slots[i];
      if (slot != kNoSlot && expired(live()[slot], clock)) slot = kNoSlot;
    }
  }
  // Where everyone is admitted, the order within a bucket shows nowhere.
  plan.list_newcomers(ids, counts, live(), policy_.quota || policy_.min_count > 1);
  if (counts) plan.list_uncounted({counts, ids.size()});

  std::size_t inserts = 0;
  for (auto arrivals = plan.first_arrivals(); !arrivals.empty();
       arrivals = plan.arrivals_after(arrivals)) {
    const std::size_t room = quota() - std::min(quota(), live().size(arrivals[0].bucket));
    inserts += std::min(arrivals.size(), room);
  }
  plan.crowded = inserts < plan.newcomers.size();
  plan.slot_end = live().slot_end_after(inserts);
  if (!plan.uncounted.empty()) plan.uncounted_bytes = live().uncounted_bytes(plan.slot_end);
  const bool waits = policy_.min_count > 1 && !forced;
  plan.pending_slot_end = pending().slot_end_after(waits ? plan.newcomers.size() : 0);
  if (plan.crowded && !crowded_) {
    plan.eviction_bytes = queue_bytes(plan.slot_end, 0, true).total() -
                          queue_bytes(plan.slot_end, 0, false).total() + lacking_counter_bytes();
  }
  if (forced && plan.crowded) plan.overflow = find_overflow(plan);
  return plan;
}

std::optional<Id> TableIndex::find_overflow(const Plan& plan) const {
  for (auto arrivals = plan.first_arrivals(); !arrivals.empty();
       arrivals = plan.arrivals_after(arrivals)) {
    const std::uint32_t b = arrivals[0].bucket;
    std::size_t size = live().size(b) + arrivals.size();
    if (size <= quota()) continue;
    live().scan(b, [&](Slot, const Record& record) { size -= expired(record, plan.clock); });
    if (size > quota()) return arrivals.back().id;
  }
  return std::nullopt;
}

void TableIndex::reserve(Plan& plan) {
  if (plan.clock != plan.step) live_.records.keep_clocks(), pending_.records.keep_clocks();
  if (!plan.uncounted.empty()) live_.records.keep_uncounted();
  // A newcomer's total stays 0, which is a safe lower bound.
  if (evicts_by_count() && (plan.crowded || by_count_.bound_count() > 0)) {
    plan.totals.resize(plan.slots.size());
  }
  if (plan.newcomers.empty()) return;
  live_.records.reserve_slots(plan.slot_end);
  pending_.records.reserve_slots(plan.pending_slot_end);
  const bool waits = policy_.min_count > 1 && !plan.forced;
  if (plan.crowded) counters(), crowded_ = true;
  reserve_expiry(live_);
  if (waits) reserve_expiry(pending_);
  std::size_t most_arrivals = 0;
  for (auto arrivals = plan.first_arrivals(); !arrivals.empty();
       arrivals = plan.arrivals_after(arrivals)) {
    const std::uint32_t b = arrivals[0].bucket;
    live_.records.trim_bucket(b, live().size(b) + arrivals.size());
    live_.records.reserve_bucket(b, std::min(live().size(b) + arrivals.size(), quota()));
    if (waits) {
      const std::size_t records = pending().size(b) + arrivals.size();
      pending_.records.trim_bucket(b, records);
      // With no quota, the limit rises with each newcomer that is admitted.
      const std::size_t limit = pending_limit(b) + (policy_.quota ? 0 : 4 * arrivals.size());
      pending_.records.reserve_bucket(b, std::min(records, limit));
    }
    most_arrivals = std::max(most_arrivals, arrivals.size());
  }
  if (waits) plan.waiting.reserve(most_arrivals);
}

void TableIndex::commit(Plan& plan, const std::uint32_t* counts, Slot* slots,
                        std::uint8_t* outcomes) {
  if (plan.generation != generation_) throw std::logic_error("the plan is out of date");
  const bool may_repeat = policy_.quota && policy_.min_count == 1 && !plan.forced;
  if (!counts && !plan.slots.empty() && !may_repeat)
    throw std::invalid_argument("the counts are missing");
  ++generation_;
  expire(plan.step, plan.clock);

  const std::size_t size = plan.slots.size();
  std::ranges::copy(plan.slots, slots);
  std::fill_n(outcomes, size, kKept);
  for (std::size_t i = 0; watched_ >= 0 && i < size; ++i) {
    if (i + kLookAhead < size && slots[i + kLookAhead] != kNoSlot) {
      live().prefetch(slots[i + kLookAhead]);
    }
    if (slots[i] != kNoSlot) displace(live_, slots[i]);
  }
  const bool notes_counts = !plan.totals.empty();
  touch_known(plan, counts, notes_counts ? plan.totals.data() : nullptr);
  // Before any is evicted, or it would be displaced a second time.
  for (const std::uint32_t i : plan.uncounted) live_.records.note_uncounted(slots[i], plan.step);
  admit(plan, counts, slots, outcomes);
  for (const std::uint32_t i : plan.uncounted) {
    // Nothing protects it, so a newcomer may have taken its slot.
    if (live()[slots[i]].last_step == plan.step) slots[i] = kNoSlot;
    if (notes_counts) plan.totals[i] = UINT32_MAX;  // Its place among the victims is as it was.
  }
  if (notes_counts) note_counts({slots, size}, plan.totals);
}

void TableIndex::touch_known(const Plan& plan, const std::uint32_t* counts, std::uint32_t* totals) {
  const auto task = [&](std::size_t begin, std::size_t end) {
    const Slot* slots = plan.slots.data();
    const auto fetch = [&](std::size_t i) {
      if (i < end && slots[i] != kNoSlot) live().prefetch_usage(slots[i]);
    };
    for (std::size_t i = begin; i < std::min(end, begin + kLookAhead); ++i) fetch(i);
    for (std::size_t i = begin; i < end; ++i) {
      fetch(i + kLookAhead);
      if (slots[i] == kNoSlot || (counts && counts[i] == 0)) continue;
      const auto total =
          live_.records.touch(slots[i], plan.step, plan.clock, counts ? counts[i] : 1);
      if (totals) totals[i] = total;
    }
  };
  // Without counts the IDs may repeat, and two threads must not count one.
  const std::size_t size = plan.slots.size();
  parallel_for(size, counts ? kIdsPerTask : size + 1, task);
}

void TableIndex::note_counts(std::span<const Slot> slots, std::span<std::uint32_t> totals) {
  const std::uint32_t highest = by_count_.bound_count();
  std::size_t kept = 0;  // The slots with a low count take the place of the totals.
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] != kNoSlot && totals[i] < highest) totals[kept++] = slots[i];
  }
  const auto low = totals.first(kept);
  for (std::size_t i = 0; i < low.size(); ++i) {
    if (i + kLookAhead < low.size()) live().prefetch(low[i + kLookAhead]);
    const std::uint32_t bucket = live().local_bucket(live()[low[i]].id);
    by_count_.note(live(), bucket, low[i]);
  }
}

void TableIndex::admit(Plan& plan, const std::uint32_t* counts, Slot* slots,
                       std::uint8_t* outcomes) {
  // A bucket may have a single newcomer, so prefetching runs ahead by newcomers, not by buckets.
  constexpr std::ptrdiff_t kNewcomersAhead = 8;
  auto ahead = plan.first_arrivals();
  for (auto arrivals = ahead; !arrivals.empty(); arrivals = plan.arrivals_after(arrivals)) {
    const Plan::Newcomer* end = arrivals.data() + arrivals.size();
    for (; !ahead.empty() && ahead.data() - end < kNewcomersAhead;
         ahead = plan.arrivals_after(ahead)) {
      prefetch_bucket(ahead);
    }
    admit_bucket(plan, arrivals, counts, slots, outcomes);
  }
}

void TableIndex::prefetch_bucket(Plan::Arrivals arrivals) const {
  const std::uint32_t bucket = arrivals[0].bucket;
  for (const auto& arrival : arrivals) live().prefetch_home(bucket, arrival.id);
  if (live().size(bucket) + arrivals.size() <= quota()) return;
  // Some listed victims will prove stale.
  const std::size_t count = arrivals.size() + arrivals.size() / 4 + 2;
  if (evicts_by_count()) {
    by_count_.prefetch(live(), bucket, count);
  } else {
    live_.by_age.prefetch(live(), bucket, count);
  }
}

void TableIndex::admit_bucket(Plan& plan, Plan::Arrivals arrivals, const std::uint32_t* counts,
                              Slot* slots, std::uint8_t* outcomes) {
  std::vector<Record>& waiting = plan.waiting;
  waiting.clear();
  bool victims_left = policy_.eviction != Eviction::kNone;
  const std::uint32_t bucket = arrivals[0].bucket;
  for (std::size_t i = 0; i < arrivals.size(); ++i) {
    const Id id = arrivals[i].id;
    const std::uint32_t position = arrivals[i].position;
    if (!counts && i > 0 && id == arrivals[i - 1].id) {  // Sorted, as there is a quota.
      slots[position] = slots[arrivals[i - 1].position];
      if (slots[position] != kNoSlot)
        live_.records.touch(slots[position], plan.step, plan.clock, 1);
      continue;
    }
    Record record{id, plan.step, plan.clock, counts ? counts[position] : 1};
    const Slot counted = pending().size(bucket) ? pending().find(id) : kNoSlot;
    if (counted != kNoSlot) {
      record.count = saturating_add(record.count, pending()[counted].count);
      drop(pending_, bucket, counted, std::nullopt);
    }
    if (!plan.forced && record.count < policy_.min_count) {
      waiting.push_back(record);
      continue;
    }
    Outcome outcome = kTookFreeSlot;
    if (live().size(bucket) >= quota()) {
      const Slot slot = victims_left ? victim(bucket, plan.step) : kNoSlot;
      if (slot == kNoSlot) {
        victims_left = false;
        ++counters()[bucket][kRejected], ++rejected_;
        if (policy_.min_count > 1) {
          waiting.push_back(record);
        } else if (counted != kNoSlot) {
          note_removal(bucket, id, plan.step);
        }
        continue;
      }
      drop(live_, bucket, slot, plan.step);
      ++counters()[bucket][kEvicted];
      outcome = kTookVictimSlot;
    }
    note_clock(live_, bucket, plan.clock);
    slots[position] = note_change(live_, live_.records.insert(bucket, record));
    outcomes[position] = outcome;
  }
  keep_pending(bucket, waiting, plan.step);
}

Slot TableIndex::victim(std::uint32_t bucket, std::int64_t step) {
  return evicts_by_count() ? by_count_.first(live(), bucket, step) : live_.oldest(bucket, step);
}

// In a full bucket the oldest count gives way. If all are of this step, the higher IDs do.
void TableIndex::keep_pending(std::uint32_t bucket, std::span<const Record> waiting,
                              std::int64_t step) {
  bool victims_left = true;
  for (const Record& record : waiting) {
    if (pending().size(bucket) >= pending_limit(bucket)) {
      const Slot slot = victims_left ? pending_.oldest(bucket, step) : kNoSlot;
      if (slot == kNoSlot) {
        victims_left = false;
        note_removal(bucket, record.id, step);
        continue;
      }
      drop(pending_, bucket, slot, step);
    }
    note_clock(pending_, bucket, record.last_clock);
    pending_.records.insert(bucket, record);
  }
}

std::int64_t TableIndex::next_expiry() const {
  if (!policy_.ttl) return INT64_MAX;
  const std::int64_t oldest = std::min(live_.oldest_clock(), pending_.oldest_clock());
  return oldest >= INT64_MAX - *policy_.ttl ? INT64_MAX : oldest + *policy_.ttl + 1;
}

std::size_t TableIndex::expire(std::int64_t step, std::int64_t clock) {
  if (!policy_.ttl || clock < next_expiry()) return 0;
  ++generation_;
  const std::size_t before = live().size();
  const std::int64_t cutoff = clock - *policy_.ttl;
  for (Aging* set : {&live_, &pending_}) {
    set->clocks.raise_below(
        cutoff, [&](std::uint32_t bucket) { return expire_bucket(*set, bucket, step, cutoff); });
  }
  return before - live().size();
}

void TableIndex::remove(std::span<const Id> ids, std::optional<std::int64_t> step) {
  ++generation_;
  constexpr std::size_t kBlock = 2048;
  Slot slots[kBlock];
  for (Aging* set : {&live_, &pending_}) {
    for (std::size_t at = 0; at < ids.size() && set->records.size() > 0; at += kBlock) {
      const auto block = ids.subspan(at, std::min(kBlock, ids.size() - at));
      set->records.find(block, slots);
      for (std::size_t i = 0; i < block.size(); ++i) {
        if (slots[i] == kNoSlot || set->records[slots[i]].count == 0) continue;
        drop(*set, set->records.local_bucket(block[i]), slots[i], step);
      }
    }
  }
}

void TableIndex::compact() noexcept {
  ++generation_;
  if (changed_ && live().free_slots() > 0) {
    live().for_moves([&](Slot from, Slot to) { changed_->note(from), changed_->note(to); });
  }
  if (live_.records.compact()) live_.by_age.forget_all(), by_count_.forget_all();
  if (pending_.records.compact()) pending_.by_age.forget_all();
  live_.by_age.follow_moves(live()), by_count_.follow_moves(live());
  pending_.by_age.follow_moves(pending());
}

void TableIndex::shed(std::int64_t step) noexcept {
  if (removals_.bytes() > 0) removals_.forget(step);
  const QueueBytes allowed = queue_bytes();
  if (live_.by_age.bytes() > allowed.live_by_age) live_.by_age.forget_all();
  if (pending_.by_age.bytes() > allowed.pending_by_age) pending_.by_age.forget_all();
  if (by_count_.bytes() > allowed.by_count) by_count_.forget_all();
}

void TableIndex::load(std::span<const Record> records, bool to_pending, Slot* slots) {
  ++generation_;
  Aging& set = to_pending ? pending_ : live_;
  RecordSet& target = set.records;
  reserve_expiry(set);
  target.reserve_slots(target.slot_end_after(records.size()));
  std::vector<std::size_t> arrivals(target.buckets());
  for (const Record& record : records) ++arrivals[live().own_bucket(record.id)];
  for (std::uint32_t b = 0; b < target.buckets(); ++b) {
    if (arrivals[b] == 0) continue;
    target.reserve_bucket(b, target.size(b) + arrivals[b]);
    set.by_age.forget(b), by_count_.forget(b);
  }
  for (const Record& record : records) {
    if (live().find(record.id) != kNoSlot || pending().find(record.id) != kNoSlot) {
      throw std::invalid_argument("an ID has two records");
    }
    const std::uint32_t bucket = live().own_bucket(record.id);
    note_clock(set, bucket, record.last_clock);
    *slots++ = note_change(set, target.insert(bucket, record));
  }
}

std::size_t TableIndex::trim(std::int64_t step, std::int64_t clock) {
  ++generation_;
  std::size_t dropped = expire(step + 1, clock);
  if (live().size() <= quota()) return dropped;
  for (std::uint32_t b = 0; b < live().buckets(); ++b) {
    for (; live().size(b) > quota(); ++dropped, ++counters()[b][kEvicted]) {
      const Slot slot = victim(b, step + 1);
      if (slot == kNoSlot) throw std::invalid_argument("a record is newer than the store");
      drop(live_, b, slot, std::nullopt);
    }
  }
  return dropped;
}

void TableIndex::load_aligned(std::span<const Record> records) {
  ++generation_;
  const std::size_t stride = policy_.quota.value() + 1;
  if (records.size() != live().slot_end() || live().size() != 0) {
    throw std::invalid_argument("the number of slots differs");
  }
  reserve_expiry(live_);
  for (std::size_t slot = 0; slot < records.size(); ++slot) {
    const Record& record = records[slot];
    if (record.count == 0) continue;
    if (live().own_bucket(record.id) != slot / stride || slot % stride == stride - 1) {
      throw std::invalid_argument("an ID is in a slot that its bucket does not give out");
    }
    if (live().find(record.id) != kNoSlot) throw std::invalid_argument("an ID has two slots");
    note_clock(live_, slot / stride, record.last_clock);
    live_.records.insert_at(slot / stride, note_change(live_, slot), record);
  }
}

}  // namespace zch
