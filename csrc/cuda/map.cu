// Finding IDs, and keeping the map in step with the host's index.
#include "common/slot_change.hpp"
#include "cuda/bags.hpp"
#include "cuda/table.hpp"

namespace zch::cuda {

// A thread per change, of which no two name one slot. Each `table` is a place in `tables`.
ZCH_KERNEL change_slots(const TableView* tables, const SlotChange* changes, Index count) {
  if (thread_index() >= count) return;
  const SlotChange change = changes[thread_index()];
  const TableView& table = tables[change.table];
  if (change.slot >= table.capacity) return;  // It has left with its extent.
  const SlotView slot = table.at_home(change.slot);
  *slot.id = change.id, *slot.in_use = change.in_use;
  if (change.in_use && table.cell_count > 0) table.add(change.id, change.slot);
}

// A thread per cell of all these tables. `firsts` has each table's first thread, and their end.
ZCH_KERNEL clear_maps(const TableView* tables, const Index* firsts, Index count) {
  const Index thread = thread_index();
  if (thread >= firsts[count]) return;
  const Index t = last_at_or_below(thread, count, [&](Index i) { return firsts[i]; });
  tables[t].cells[thread - firsts[t]] = kNoSlot;
}

// The same, with a thread per slot that the index has handed out.
ZCH_KERNEL fill_maps(const TableView* tables, const Index* firsts, Index count) {
  const Index thread = thread_index();
  if (thread >= firsts[count]) return;
  const Index t = last_at_or_below(thread, count, [&](Index i) { return firsts[i]; });
  const SlotView slot = tables[t].at_home(thread - firsts[t]);
  if (*slot.in_use) tables[t].add(*slot.id, thread - firsts[t]);
}

// A thread per position. Points it at its ID's weights, or at null. `tables` go by shard.
ZCH_KERNEL find_rows(Bags bags, Positions positions, const TableView* tables, Index table_count,
                     Index world_size, RowPointer* rows) {
  const Index p = thread_index();
  if (p >= positions.size || positions.features[p] == kNoFeature) return;
  const Id id = positions.ids[p];
  const Index rank = bucket_of(id) / (kBuckets / std::uint32_t(world_size));
  const TableView& table = tables[rank * table_count + bags.features[positions.features[p]].table];
  const Slot slot = table.find(id);
  rows[p] =
      slot == kNoSlot ? RowPointer(nullptr) : RowPointer(table[slot].weights, table.is_bfloat16);
}

// A thread per ID, where each bucket has a run of slots. An unknown ID gets its bucket's last,
// which is outside the table if the bucket is. Unless it is null, `unknown` counts those.
ZCH_KERNEL find_aligned(const TableView* table, Index first_bucket, Index slots_per_bucket,
                        const Id* ids, Index count, Index* slots, unsigned long long* unknown) {
  const Index i = thread_index();
  if (i >= count) return;
  const Slot slot = table->find(ids[i]);
  slots[i] = slot != kNoSlot ? slot : (bucket_of(ids[i]) - first_bucket + 1) * slots_per_bucket - 1;
  if (slot == kNoSlot && unknown) atomicAdd(unknown, 1ULL);
}

}  // namespace zch::cuda
