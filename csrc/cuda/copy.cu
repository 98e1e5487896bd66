// Rows into and out of their slots, bit for bit, and rows in bfloat16 for the wire.
#include "common/rounding.hpp"
#include "cuda/quad.hpp"
#include "cuda/table.hpp"

namespace zch::cuda {

// Some slots of one table, and a line of weights and one of optimizer state for each.
struct SlotRows {
  const Slot* slots;
  Index count;
  float *weights, *state;
};

// Null stands for zeros.
inline void copy_row(float* to, const float* from, int width, const Team& team) {
  for (int column = team.first_column(); column < width; column += team.stride()) {
    store(to, column, width, from ? load(from, column, width) : Quad{});
  }
}

// A team per slot. A null `state` is left out.
ZCH_KERNEL read_slots(const TableView* table, SlotRows rows, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= rows.count) return;
  const SlotView slot = (*table)[rows.slots[team.row]];
  copy_row(rows.weights + team.row * table->dim, slot.weights, table->dim, team);
  if (!rows.state) return;
  copy_row(rows.state + team.row * table->state_dim, slot.state, table->state_dim, team);
}

// A team per slot. A null `state` stands for zeros.
ZCH_KERNEL write_slots(const TableView* table, SlotRows rows, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= rows.count) return;
  const SlotView slot = (*table)[rows.slots[team.row]];
  copy_row(slot.weights, rows.weights + team.row * table->dim, table->dim, team);
  const float* state = rows.state ? rows.state + team.row * table->state_dim : nullptr;
  copy_row(slot.state, state, table->state_dim, team);
}

// A thread per four values. `halves` has room for whole fours.
ZCH_KERNEL round_to_bfloat16(const float* values, Index count, std::uint64_t* halves) {
  const Index first = 4 * thread_index();
  if (first >= count) return;
  const Quad quad = load(values + first, 0, std::min(count - first, Index{4}));
  std::uint64_t four = 0;
  for (int i = 0; i < 4; ++i) four |= std::uint64_t{to_bfloat16(quad.at[i])} << 16 * i;
  halves[thread_index()] = four;
}

}  // namespace zch::cuda
