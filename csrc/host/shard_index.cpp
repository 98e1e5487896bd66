#include "host/shard_index.hpp"

#include <atomic>
#include <numeric>
#include <stdexcept>

#include "host/reduce.hpp"

namespace zch {
namespace {

constexpr std::size_t kIdsPerTask = 4096;
// What a table takes beside its OpenTable: its entries in the shard's containers.
constexpr std::size_t kTableEntryBytes = 96;
// Below this, a table's free slots are not worth a call from Python.
constexpr std::size_t kLeastFreeBytes = 64 << 10;

std::uint64_t new_stamp() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

bool has_gpu_map(RowHome home) { return home == RowHome::kExtents || home == RowHome::kPinned; }

void check_positions(const Share& share, std::span<const std::int32_t> positions) {
  if (!std::ranges::is_sorted(positions) || !all_within(positions, 0, share.ids.size())) {
    throw std::invalid_argument("the positions are out of order or out of range");
  }
}

// Threads take whole tables. If one has most of the IDs, it is better left to share its own work.
template <class Work>
void for_parts(StepPlan& plan, const Work& work) {
  const Layout& layout = plan.share->layout;
  std::size_t largest = 0;
  for (const auto& part : plan.parts) largest = std::max(largest, layout.rows(part.segment));
  const std::size_t size = plan.parts.size(), each = 1 + layout.rows() / (size + 1);
  const std::size_t grain = 3 * largest > 2 * layout.rows() ? size + 1 : 1 + kIdsPerTask / each;
  parallel_for(size, grain, [&](std::size_t begin, std::size_t end) {
    while (begin < end) work(plan.parts[begin++]);
  });
}

}  // namespace

OpenTable::OpenTable(const TableSpec& declared, std::uint32_t first_bucket, std::uint32_t buckets,
                     RowFormat format, RowHome home, std::shared_ptr<SpillCache> cache)
    : spec(declared),
      rows(spec.dim, spec.state_dim(), format, home, spec.is_bfloat16(), std::move(cache)),
      index(first_bucket, buckets, spec.policy) {
  if (has_gpu_map(home)) index.list_changed_slots();
}

Footprint OpenTable::footprint() const {
  const std::size_t own = sizeof(OpenTable) - sizeof(TableIndex) + kTableEntryBytes;
  const std::size_t end = index.live().slot_end();
  return {own + index.bytes(), rows.bytes_for(end), rows.spilled_bytes_for(end)};
}

Footprint OpenTable::growth(std::size_t live, std::size_t pending) const {
  if (live + pending == 0) return {};
  const std::size_t end = index.live().slot_end();
  return {index.growth_bound(live, pending), rows.bytes_for(end + live) - rows.bytes_for(end),
          rows.spilled_bytes_for(end + live) - rows.spilled_bytes_for(end)};
}

bool OpenTable::has_free_slots() const {
  return index.live().free_slots() + index.pending().free_slots() > 0;
}

// A compaction takes time in proportion to the table, so it waits until a quarter has left.
// On a disk even that would hold up a step for minutes, so there it waits until memory is short.
bool OpenTable::is_sparse() const {
  const auto is_sparse = [](const RecordSet& records, std::size_t row_bytes) {
    const std::size_t free = records.free_slots();
    return 4 * free > records.slot_end() && free * (sizeof(Record) + row_bytes) >= kLeastFreeBytes;
  };
  if (rows.cache()) return false;
  return is_sparse(index.live(), rows.bytes_per_slot()) || is_sparse(index.pending(), 0);
}

ShardIndex::ShardIndex(std::uint32_t first_bucket, std::uint32_t buckets, RowFormat format,
                       RowHome home, std::shared_ptr<SpillCache> cache)
    : first_bucket_(first_bucket),
      buckets_(buckets),
      format_(format),
      home_(home),
      cache_(std::move(cache)),
      schema_(std::make_shared<Schema>(std::span<const TableSpec>())),
      stamp_(new_stamp()) {}

const TableSpec& ShardIndex::spec_of(TableNumber number) const {
  const TableSpec* spec = schema_->find(number);
  if (!spec) throw std::invalid_argument("there is no such table");
  return *spec;
}

std::vector<OpenTable*> ShardIndex::resolve(const Share& share) const {
  std::vector<OpenTable*> tables(share.tables.size());
  for (std::size_t t = 0; t < tables.size(); ++t) {
    if (const auto found = by_number_.find(share.tables[t]); found != by_number_.end()) {
      prefetch_bytes(tables[t] = found->second, sizeof(OpenTable));
    }
  }
  for (std::size_t t = 0; t < tables.size(); ++t) {
    const TableSpec& spec = tables[t] ? tables[t]->spec : spec_of(share.tables[t]);
    if (spec.dim != share.layout.dims[t]) throw std::invalid_argument("a table has another dim");
  }
  return tables;
}

std::vector<OpenTable*> ShardIndex::find(Share& share) const {
  const std::vector<OpenTable*> tables = resolve(share);
  if (share.slots.size() != share.ids.size()) share.slots = Buffer<Slot>(share.ids.size());
  parallel_for(share.ids.size(), 2 * kIdsPerTask, [&](std::size_t first, std::size_t last) {
    for_segments(
        share.layout.starts, first, last, [&](std::size_t t, std::size_t begin, std::size_t end) {
          if (!tables[t]) return void(std::ranges::fill(share.slots.span(begin, end), kNoSlot));
          tables[t]->index.live().find(share.ids.subspan(begin, end - begin), &share.slots[begin]);
        });
  });
  share.stamp = stamp_;
  return tables;
}

Buffer<float> ShardIndex::initial_vectors(const Share& share,
                                          std::span<const std::int32_t> positions) const {
  check_positions(share, positions);
  Layout layout;
  std::vector<const Initializer*> initializers;
  for (std::size_t t = 0; t < share.tables.size(); ++t) {
    const auto end = std::ranges::lower_bound(positions, std::int32_t(share.layout.starts[t + 1]));
    layout.add(end - positions.begin() - layout.rows(), share.layout.dims[t]);
    initializers.push_back(layout.rows(t) ? &spec_of(share.tables[t]).initializer : nullptr);
  }
  Buffer<float> vectors(layout.floats());
  layout.run(2 * layout.rows(),
             [&](std::size_t t, std::size_t begin, std::size_t end, std::size_t dim) {
               float* out = &vectors[layout.offset(t, begin)];
               for (std::size_t i = begin; i < end; ++i, out += dim) {
                 initializers[t]->fill(share.ids[positions[i]], out, dim);
               }
             });
  return vectors;
}

void ShardIndex::fill_initial(const Share& share, std::span<const std::int32_t> positions,
                              std::span<float> out) const {
  check_positions(share, positions);
  if (positions.empty()) return;
  const std::size_t dim = out.size() / positions.size();
  for_rows(positions.size(), 2 * dim, [&](std::size_t i, std::size_t last) {
    const std::size_t from = positions[i], to = positions[last - 1] + 1;
    for_segments(share.layout.starts, from, to, [&](std::size_t t, std::size_t, std::size_t end) {
      const TableSpec& spec = spec_of(share.tables[t]);
      if (std::size_t(spec.dim) != dim) throw std::invalid_argument("a table has another dim");
      for (; i < last && std::size_t(positions[i]) < end; ++i) {
        spec.initializer.fill(share.ids[positions[i]], &out[i * dim], dim);
      }
    });
  });
}

StepPlan ShardIndex::plan(const Share& share, StepKind kind, std::int64_t step, std::int64_t clock,
                          const std::uint32_t* counts) const {
  StepPlan plan;
  plan.share = &share, plan.kind = kind, plan.step = step, plan.clock = clock, plan.stamp = stamp_;
  plan.tables = resolve(share);
  plan.parts.reserve(plan.tables.size());
  for (std::size_t t = 0; t < plan.tables.size(); ++t) {
    OpenTable*& table = plan.tables[t];
    if (share.layout.rows(t) == 0 || (!table && kind == StepKind::kRemove)) continue;
    if (!table) {
      table = plan.opened.emplace_back(new_table(share.tables[t])).get();
      plan.growth += table->footprint();
    }
    plan.parts.push_back({table, t, {}});
  }
  if (kind == StepKind::kRemove) return plan;

  for_parts(plan, [&](StepPlan::Part& part) {
    const std::size_t first = share.layout.starts[part.segment];
    const Slot* found = share.stamp == stamp_ ? &share.slots[first] : nullptr;
    part.plan =
        part.table->index.plan(share.ids_of(part.segment), step, clock, kind == StepKind::kAssign,
                               found, counts ? counts + first : nullptr);
  });
  for (const auto& [table, t, planned, _] : plan.parts) {
    plan.growth += table->growth(planned.slot_end - table->index.live().slot_end(),
                                 planned.pending_slot_end - table->index.pending().slot_end());
    plan.growth.index += planned.clock_bytes + planned.eviction_bytes + planned.uncounted_bytes;
    if (cache_) {
      plan.working_set += share.layout.rows(t) * SpillCache::entry_bytes(*table->rows.spilled());
    }
    if (planned.slot_end > INT32_MAX) plan.too_large = t;
    if (planned.overflow) {
      const auto ids = share.ids_of(t);
      plan.overflow = &*std::ranges::find(ids, *planned.overflow) - share.ids.data();
    }
  }
  return plan;
}

void ShardIndex::reserve(StepPlan& plan) {
  if (plan.stamp != stamp_ || plan.overflow) throw std::logic_error("the plan cannot be reserved");
  for (; !plan.opened.empty(); plan.opened.pop_back()) adopt(std::move(plan.opened.back()));
  plan.slots = Buffer<Slot>(plan.share->ids.size());
  plan.outcomes = Buffer<std::uint8_t>(plan.share->ids.size());
  // Any table may expire records.
  plan.changed.reserve(next_expiry_ <= plan.clock ? plan.parts.size() + tables_.size()
                                                  : plan.parts.size());
  if (plan.kind == StepKind::kRemove) return;
  if (plan.kind == StepKind::kAssign) plan.ones.assign(plan.share->ids.size(), 1);
  for_parts(plan, [](StepPlan::Part& part) { part.table->index.reserve(part.plan); });
}

void ShardIndex::commit(StepPlan& plan, const std::uint32_t* counts,
                        std::optional<std::int64_t> watched) {
  const Share& share = *plan.share;
  if (plan.stamp != stamp_ || !plan.opened.empty() || plan.slots.size() != share.ids.size()) {
    throw std::logic_error("the plan is out of date, or was not reserved");
  }
  if (plan.kind == StepKind::kAssign) counts = plan.ones.data();
  if (plan.kind == StepKind::kUpdate && !counts && !plan.parts.empty()) {
    throw std::invalid_argument("the counts are missing");
  }
  stamp_ = new_stamp();
  for_parts(plan, [&](StepPlan::Part& part) {
    TableIndex& index = part.table->index;
    index.watch(watched);
    if (plan.kind == StepKind::kRemove) {
      index.expire(plan.step, plan.clock);
      return index.remove(share.ids_of(part.segment), plan.step);
    }
    const std::size_t first = share.layout.starts[part.segment];
    const std::int64_t rejected = index.rejected();
    index.commit(part.plan, counts + first, &plan.slots[first], &plan.outcomes[first]);
    part.rejected = index.rejected() - rejected;
  });
  for (const StepPlan::Part& part : plan.parts) {
    part.table->last_change = plan.step;
    if (watched) plan.changed.push_back(part.table->ordinal);
    count(*part.table);
  }
  if (next_expiry_ <= plan.clock) expire_others(plan, watched);
}

void ShardIndex::expire_others(StepPlan& plan, std::optional<std::int64_t> watched) {
  for (std::size_t ordinal = 0; ordinal < tables_.size(); ++ordinal) {
    if (expiries_[ordinal] > plan.clock) continue;
    OpenTable& table = *tables_[ordinal];
    table.index.watch(watched);
    if (table.index.expire(plan.step, plan.clock)) table.last_change = plan.step;
    if (watched) plan.changed.push_back(ordinal);
    count(table);
  }
  next_expiry_ = expiries_.empty() ? INT64_MAX : std::ranges::min(expiries_);
}

OpenTable& ShardIndex::open(TableNumber number) {
  if (!by_number_.contains(number)) {
    adopt(new_table(number));
    stamp_ = new_stamp();
  }
  return *by_number_.at(number);
}

void ShardIndex::recount(OpenTable& table) {
  stamp_ = new_stamp();
  count(table);
}

std::vector<std::int32_t> ShardIndex::compactable(bool all) {
  std::vector<std::int32_t> ordinals;
  for (const auto& table : tables_) {
    if (all ? table->has_free_slots() : table->is_sparse()) ordinals.push_back(table->ordinal);
  }
  wants_compaction_ = false;
  return ordinals;
}

void ShardIndex::shed(std::int64_t step) {
  for (const auto& table : tables_) table->index.shed(step), count(*table);
}

std::size_t ShardIndex::changed_slots() const {
  std::size_t total = 0;
  for (const OpenTable* table : unsent_) total += table->index.changed_slots();
  return total;
}

std::size_t ShardIndex::take_changed_slots(std::span<SlotChange> out) noexcept {
  std::size_t taken = 0;
  for (; !unsent_.empty(); unsent_.pop_back()) {
    OpenTable& table = *unsent_.back();
    taken += table.index.take_changed_slots(table.ordinal, out.subspan(taken));
    if (table.index.changed_slots() > 0) break;
    table.is_unsent = false;
  }
  return taken;
}

std::unique_ptr<OpenTable> ShardIndex::new_table(TableNumber number) const {
  return std::make_unique<OpenTable>(spec_of(number), first_bucket_, buckets_, format_, home_,
                                     cache_);
}

void ShardIndex::adopt(std::unique_ptr<OpenTable> table) {
  // All that can throw comes first, so that the containers stay in step.
  if (tables_.size() == tables_.capacity()) tables_.reserve(2 * tables_.size() + 1);
  expiries_.reserve(tables_.capacity());
  if (has_gpu_map(home_)) unsent_.reserve(tables_.capacity());
  by_number_.emplace(table->spec.number, table.get());
  table->ordinal = tables_.size();
  expiries_.push_back(INT64_MAX);
  count(*tables_.emplace_back(std::move(table)));
}

void ShardIndex::count(OpenTable& table) {
  const Footprint before = std::exchange(table.counted, table.footprint());
  const auto [index, rows, spilled] = table.counted;
  footprint_ += {index - before.index, rows - before.rows, spilled - before.spilled};
  if (cache_) cache_->count_index(*table.rows.spilled(), index + rows);
  wants_compaction_ |= table.is_sparse();
  if (table.index.changed_slots() > 0 && !std::exchange(table.is_unsent, true)) {
    unsent_.push_back(&table);
  }
  next_expiry_ = std::min(next_expiry_, expiries_[table.ordinal] = table.index.next_expiry());
}

}  // namespace zch
