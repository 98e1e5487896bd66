// Rows into and out of their slots, and rows in bfloat16 for the wire.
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

// A team per slot. A null `state` is left out.
ZCH_KERNEL read_slots(const TableView* table, SlotRows rows, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= rows.count) return;
  const SlotView slot = (*table)[rows.slots[team.row]];
  const int dim = table->dim;
  for (int column = team.first_column(); column < dim; column += team.stride()) {
    const Quad quad = load_weights({slot.weights, table->is_bfloat16 != 0}, column, dim);
    store(rows.weights + team.row * dim, column, dim, quad);
  }
  if (!rows.state) return;
  copy_row(rows.state + team.row * table->state_dim, slot.state, table->state_dim, team);
}

// A team per slot. A null `state` stands for zeros.
ZCH_KERNEL write_slots(const TableView* table, SlotRows rows, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= rows.count) return;
  const SlotView slot = (*table)[rows.slots[team.row]];
  const int dim = table->dim;
  for (int column = team.first_column(); column < dim; column += team.stride()) {
    const Quad quad = load(rows.weights + team.row * dim, column, dim);
    if (table->is_bfloat16) {
      store_halves(slot.weights, column, dim, quad, [](float x, int) { return to_bfloat16(x); });
    } else {
      store(slot.weights, column, dim, quad);
    }
  }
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
