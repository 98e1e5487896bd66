#include "host/table_index.hpp"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "host/reduce.hpp"
#include "host/threads.hpp"

namespace zch {
namespace {

constexpr std::size_t kLookAhead = 32;
constexpr std::size_t kIdsPerTask = 8192;

}  // namespace

Slot TableIndex::Aging::oldest(std::uint32_t bucket, std::int64_t step) {
  by_age.resize(records.buckets());
  return by_age[bucket].first(records, bucket, step);
}

void TableIndex::displace(Aging& set, Slot slot) {
  if (watched_ < 0) return;
  if (const Record record = set.records[slot]; record.last_step <= watched_) {
    set.displaced.push_back({record, slot});
  }
}

std::vector<Displaced> TableIndex::take_displaced(bool pending) {
  return std::exchange((pending ? pending_ : live_).displaced, {});
}

void TableIndex::note_removal(std::uint32_t bucket, Id id, std::int64_t step) {
  if (policy_.aligned_slots) return;  // Their owner saves them whole.
  removals_.note(bucket, id, step, live().size(bucket) + pending().size(bucket));
}

void TableIndex::drop(Aging& set, std::uint32_t bucket, Slot slot,
                      std::optional<std::int64_t> step) {
  displace(set, slot);
  if (step) note_removal(bucket, set.records[slot].id, *step);
  set.records.erase(bucket, slot);
}

std::vector<Id> TableIndex::removed_since(std::uint32_t first, std::uint32_t last,
                                          std::int64_t step) const {
  live().check_range(first, last);
  std::vector<Id> ids;
  for (std::uint32_t bucket = first; bucket < last; ++bucket) {
    removals_.since(bucket, step, [&](Id id) {
      if (live().find(id) == kNoSlot && pending().find(id) == kNoSlot) ids.push_back(id);
    });
  }
  return ids;
}

// The clock never decreases, so the oldest by step is also the oldest by clock.
std::size_t TableIndex::expire_bucket(Aging& set, std::uint32_t bucket, std::int64_t step,
                                      std::int64_t cutoff) {
  if (set.records.size(bucket) == 0) return 0;
  set.oldest_clock.resize(set.records.buckets());
  std::int64_t& oldest_clock = set.oldest_clock[bucket];
  std::size_t gone = 0;
  while (oldest_clock < cutoff) {
    const Slot slot = set.oldest(bucket, step);
    if (slot == kNoSlot) break;
    oldest_clock = set.records[slot].last_clock;
    if (oldest_clock >= cutoff) break;
    drop(set, bucket, slot, step);
    ++gone;
  }
  return gone;
}

TableIndex::TableIndex(std::uint32_t first_bucket, std::uint32_t buckets, const Policy& policy)
    : policy_(policy),
      live_{RecordSet(first_bucket, buckets, policy.aligned_slots ? policy.quota.value() + 1 : 0)},
      pending_{RecordSet(first_bucket, buckets, 0)},
      by_count_(policy.quota && policy.eviction == Eviction::kLfu ? buckets : 0),
      counters_(buckets),
      removals_(buckets) {}

std::size_t TableIndex::bytes() const {
  std::size_t total = live().bytes() + pending().bytes() + removals_.bytes();
  for (const auto& queue : live_.by_age) total += queue.bytes();
  for (const auto& queue : pending_.by_age) total += queue.bytes();
  for (const auto& queue : by_count_) total += queue.bytes();
  return total;
}

std::size_t TableIndex::pending_limit(std::uint32_t bucket) const {
  return 4096 + 4 * policy_.quota.value_or(live().size(bucket));
}

std::uint32_t TableIndex::own_bucket(Id id) const {
  const std::uint32_t bucket = live().local_bucket(id);
  if (bucket >= live().buckets()) throw std::invalid_argument("an ID belongs to another shard");
  return bucket;
}

Plan TableIndex::plan(std::span<const Id> ids, std::int64_t step, std::int64_t clock, bool forced,
                      const Slot* found) const {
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
  if (policy_.ttl) {
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (i + kLookAhead < ids.size() && plan.slots[i + kLookAhead] != kNoSlot) {
        live().prefetch_usage(plan.slots[i + kLookAhead]);
      }
      Slot& slot = plan.slots[i];
      if (slot != kNoSlot && expired(live()[slot], clock)) slot = kNoSlot;
    }
  }
  group_newcomers(ids, plan);

  std::size_t inserts = 0;
  for (std::uint32_t b = 0; b + 1 < plan.starts.size(); ++b) {
    const std::size_t room = quota() - std::min(quota(), live().size(b));
    inserts += std::min<std::size_t>(plan.starts[b + 1] - plan.starts[b], room);
  }
  plan.slot_end = live().slot_end_after(inserts);
  const bool waits = policy_.min_count > 1 && !forced;
  plan.pending_slot_end = pending().slot_end_after(waits ? plan.newcomers.size() : 0);
  if (forced) plan.overflow = find_overflow(plan);
  return plan;
}

void TableIndex::group_newcomers(std::span<const Id> ids, Plan& plan) const {
  const auto count = std::ranges::count(plan.slots, kNoSlot);
  if (count == 0) return;
  plan.newcomers.resize(count);
  plan.starts.assign(live().buckets() + 1, 0);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (plan.slots[i] == kNoSlot) ++plan.starts[own_bucket(ids[i])];
  }
  std::partial_sum(plan.starts.begin(), plan.starts.end(), plan.starts.begin());
  for (std::uint32_t i = ids.size(); i-- > 0;) {
    if (plan.slots[i] == kNoSlot) plan.newcomers[--plan.starts[own_bucket(ids[i])]] = {ids[i], i};
  }
  // Where everyone is admitted, the order shows nowhere.
  if (!policy_.quota && policy_.min_count == 1) return;
  for (std::uint32_t b = 0; b < live().buckets(); ++b) {
    std::ranges::sort(plan.newcomers.begin() + plan.starts[b],
                      plan.newcomers.begin() + plan.starts[b + 1], {}, &Plan::Newcomer::id);
  }
}

std::optional<Id> TableIndex::find_overflow(const Plan& plan) const {
  for (std::uint32_t b = 0; b + 1 < plan.starts.size(); ++b) {
    std::size_t size = live().size(b) + (plan.starts[b + 1] - plan.starts[b]);
    if (size <= quota()) continue;
    live().scan(b, [&](Slot, const Record& record) { size -= expired(record, plan.clock); });
    if (size > quota()) return plan.newcomers[plan.starts[b + 1] - 1].id;
  }
  return std::nullopt;
}

void TableIndex::reserve(const Plan& plan) {
  if (plan.clock != plan.step) live_.records.keep_clocks(), pending_.records.keep_clocks();
  live_.records.reserve_slots(plan.slot_end);
  pending_.records.reserve_slots(plan.pending_slot_end);
  const bool waits = policy_.min_count > 1 && !plan.forced;
  for (std::uint32_t b = 0; b + 1 < plan.starts.size(); ++b) {
    const std::size_t arrivals = plan.starts[b + 1] - plan.starts[b];
    live_.records.trim_bucket(b, live().size(b) + arrivals);
    live_.records.reserve_bucket(b, std::min(live().size(b) + arrivals, quota()));
    if (waits) {
      pending_.records.trim_bucket(b, pending().size(b) + arrivals);
      pending_.records.reserve_bucket(b, std::min(pending().size(b) + arrivals, pending_limit(b)));
    }
  }
}

void TableIndex::commit(const Plan& plan, const std::uint32_t* counts, Slot* slots,
                        std::uint8_t* outcomes) {
  if (plan.generation != generation_) throw std::logic_error("the plan is out of date");
  const bool may_repeat = policy_.quota && policy_.min_count == 1 && !plan.forced;
  if (!counts && !plan.slots.empty() && !may_repeat)
    throw std::invalid_argument("the counts are missing");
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
  // For LFU: each ID's count after the step. A newcomer's stays 0, which is a safe lower bound.
  std::vector<std::uint32_t> totals(by_count_.empty() ? 0 : size);
  // Two threads must not count one ID.
  parallel_for(size, counts ? kIdsPerTask : size + 1, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kLookAhead < end && slots[i + kLookAhead] != kNoSlot) {
        live().prefetch_usage(slots[i + kLookAhead]);
      }
      if (slots[i] == kNoSlot) continue;
      const auto total =
          live_.records.touch(slots[i], plan.step, plan.clock, counts ? counts[i] : 1);
      if (!totals.empty()) totals[i] = total;
    }
  });

  for (std::uint32_t b = 0; b + 1 < plan.starts.size(); ++b) {
    if (b + 2 < plan.starts.size()) prefetch_bucket(plan, b + 1);
    admit_bucket(plan, b, counts, slots, outcomes);
  }
  if (!by_count_.empty()) note_counts({slots, size}, totals);
}

void TableIndex::note_counts(std::span<const Slot> slots, std::span<const std::uint32_t> totals) {
  std::uint32_t highest = 0;
  for (const auto& queue : by_count_) highest = std::max(highest, queue.bound_count());
  std::vector<Slot> low;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (slots[i] != kNoSlot && totals[i] < highest) low.push_back(slots[i]);
  }
  for (std::size_t i = 0; i < low.size(); ++i) {
    if (i + kLookAhead < low.size()) live().prefetch(low[i + kLookAhead]);
    const std::uint32_t bucket = live().local_bucket(live()[low[i]].id);
    by_count_[bucket].note(live(), bucket, low[i]);
  }
}

void TableIndex::prefetch_bucket(const Plan& plan, std::uint32_t bucket) const {
  const auto arrivals = plan.arrivals(bucket);
  for (const auto& arrival : arrivals) live().prefetch_home(bucket, arrival.id);
  if (arrivals.empty() || live().size(bucket) + arrivals.size() <= quota()) return;
  // Some listed victims will prove stale.
  const std::size_t count = arrivals.size() + arrivals.size() / 4 + 2;
  if (!by_count_.empty()) {
    by_count_[bucket].prefetch(live(), bucket, count);
  } else if (!live_.by_age.empty()) {
    live_.by_age[bucket].prefetch(live(), bucket, count);
  }
}

void TableIndex::admit_bucket(const Plan& plan, std::uint32_t bucket, const std::uint32_t* counts,
                              Slot* slots, std::uint8_t* outcomes) {
  std::vector<Record> waiting;
  bool victims_left = policy_.eviction != Eviction::kNone;
  const auto arrivals = plan.arrivals(bucket);
  for (std::size_t i = 0; i < arrivals.size(); ++i) {
    const auto [id, position] = arrivals[i];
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
        ++counters_[bucket][kRejected], ++rejected_;
        if (policy_.min_count > 1) {
          waiting.push_back(record);
        } else if (counted != kNoSlot) {
          note_removal(bucket, id, plan.step);
        }
        continue;
      }
      drop(live_, bucket, slot, plan.step);
      ++counters_[bucket][kEvicted];
      outcome = kTookVictimSlot;
    }
    slots[position] = live_.records.insert(bucket, record);
    outcomes[position] = outcome;
  }
  keep_pending(bucket, waiting, plan.step);
}

Slot TableIndex::victim(std::uint32_t bucket, std::int64_t step) {
  return by_count_.empty() ? live_.oldest(bucket, step)
                           : by_count_[bucket].first(live(), bucket, step);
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
    pending_.records.insert(bucket, record);
  }
}

std::size_t TableIndex::expire(std::int64_t step, std::int64_t clock) {
  ++generation_;
  if (!policy_.ttl) return 0;
  std::size_t total = 0;
  for (std::uint32_t b = 0; b < live().buckets(); ++b) {
    const std::size_t gone = expire_bucket(live_, b, step, clock - *policy_.ttl);
    counters_[b][kExpired] += gone;
    total += gone;
    expire_bucket(pending_, b, step, clock - *policy_.ttl);
  }
  return total;
}

void TableIndex::remove(std::span<const Id> ids, std::optional<std::int64_t> step) {
  ++generation_;
  std::vector<Slot> slots(ids.size());
  for (Aging* set : {&live_, &pending_}) {
    set->records.find(ids, slots.data());
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (slots[i] == kNoSlot || set->records[slots[i]].count == 0) continue;
      drop(*set, set->records.local_bucket(ids[i]), slots[i], step);
    }
  }
}

void TableIndex::load(std::span<const Record> records, bool to_pending, Slot* slots) {
  ++generation_;
  RecordSet& target = to_pending ? pending_.records : live_.records;
  target.reserve_slots(target.slot_end_after(records.size()));
  std::vector<std::size_t> arrivals(target.buckets());
  for (const Record& record : records) ++arrivals[own_bucket(record.id)];
  for (std::uint32_t b = 0; b < target.buckets(); ++b) {
    target.reserve_bucket(b, target.size(b) + arrivals[b]);
  }
  for (const Record& record : records) {
    if (live().find(record.id) != kNoSlot || pending().find(record.id) != kNoSlot) {
      throw std::invalid_argument("an ID has two records");
    }
    *slots++ = target.insert(own_bucket(record.id), record);
  }
}

std::size_t TableIndex::trim(std::int64_t step, std::int64_t clock) {
  std::size_t dropped = expire(step + 1, clock);
  for (std::uint32_t b = 0; b < live().buckets(); ++b) {
    for (; live().size(b) > quota(); ++dropped, ++counters_[b][kEvicted]) {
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
  for (std::size_t slot = 0; slot < records.size(); ++slot) {
    const Record& record = records[slot];
    if (record.count == 0) continue;
    if (own_bucket(record.id) != slot / stride || slot % stride == stride - 1) {
      throw std::invalid_argument("an ID is in a slot that its bucket does not give out");
    }
    if (live().find(record.id) != kNoSlot) throw std::invalid_argument("an ID has two slots");
    live_.records.insert_at(slot / stride, slot, record);
  }
}

}  // namespace zch
