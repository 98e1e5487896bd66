// Rows between pinned host memory and their frames on the GPU, bit for bit.
#include "cuda/quad.hpp"
#include "cuda/table.hpp"

namespace zch::cuda {

inline void copy_slot(const TableView& table, SlotView to, SlotView from, const Team& team) {
  copy_row(to.weights, from.weights, table.words(), team);
  copy_row(to.state, from.state, table.state_dim, team);
}

// A team per frame. Each gets the slot of its own number, which may be yet to come.
ZCH_KERNEL fill_frames(const TableView* table, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= table->frame_count) return;
  if (team.member == 0) table->owners[team.row] = team.row;
  if (team.row >= table->capacity) return;
  copy_slot(*table, table->in_frame(team.row), table->at_home(team.row), team);
}

// A team per frame. After it, the host has every row.
ZCH_KERNEL empty_frames(const TableView* table, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= table->frame_count || table->owners[team.row] >= table->capacity) return;
  copy_slot(*table, table->at_home(table->owners[team.row]), table->in_frame(team.row), team);
}

// A team per ID of a step. The host has chosen those that take their frames, and no two share one.
ZCH_KERNEL take_frames(Layout layout, const TableView* tables, const Slot* slots,
                       const std::uint8_t* takes, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= layout.rows || !takes[team.row]) return;
  const TableView& table = tables[layout.segment_of(team.row).table];
  const Slot slot = slots[team.row];
  const Index frame = table.frame_of(slot);
  // A member has the same columns in both copies.
  copy_slot(table, table.at_home(table.owners[frame]), table.in_frame(frame), team);
  copy_slot(table, table.in_frame(frame), table.at_home(slot), team);
  __syncwarp(team.lanes());  // All have read the old owner.
  if (team.member == 0) table.owners[frame] = slot;
}

}  // namespace zch::cuda
