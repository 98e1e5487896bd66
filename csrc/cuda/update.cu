// The optimizers' step on all rows of a shard, with the bits of csrc/host/engine.cpp.
#include "common/optimizers.hpp"
#include "cuda/quad.hpp"
#include "cuda/table.hpp"

namespace zch::cuda {

// Per table of the step.
struct StepTables {
  const TableView* views;
  const Initializer* initializers;
  const RowUpdate* updates;
};

// Per ID. The host's commit gave the last two.
struct StepRows {
  const Id* ids;
  const float* gradients;
  const Slot* slots;           // kNoSlot if it got none.
  const std::uint8_t* is_new;  // Then its slot holds another ID's row, or nothing yet.
};

// One ID's row, as one member of its team sees it.
struct Row {
  Quad weights(int column) const {
    return is_new ? initial_quad(initializer, id, column) : load(slot.weights, column, dim);
  }

  Quad state(int part, int column) const {
    return is_new ? Quad{} : load(slot.state + part * dim, column, dim);
  }

  Quad gradient(int column, const Quad& weights) const {
    Quad quad = load(summed, column, dim);
    if (update.decays()) update.add_decay(weights.at, quad.at, quad.at, 4);
    return quad;
  }

  const RowUpdate& update;
  const Initializer& initializer;
  Id id;
  bool is_new;
  int dim;
  SlotView slot;
  const float* summed;
};

// The optimizer's state is `parts` rows: none, one or two.
inline void update_elementwise(const Row& row, int parts, const Team& team) {
  for (int column = team.first_column(); column < row.dim; column += team.stride()) {
    Quad weights = row.weights(column), first{}, second{};
    if (parts > 0) first = row.state(0, column);
    if (parts > 1) second = row.state(1, column);
    const Quad gradient = row.gradient(column, weights);
    row.update.elementwise(weights.at, first.at, second.at, gradient.at, 4);
    store(row.slot.weights, column, row.dim, weights);
    if (parts > 0) store(row.slot.state, column, row.dim, first);
    if (parts > 1) store(row.slot.state + row.dim, column, row.dim, second);
  }
}

// In the order of `square_sum`. Any four neighbours hold its 16 lanes, so all members get the sum.
inline float sum_squares(const Row& row, const Team& team) {
  Quad lanes{};
  for (int column = 4 * (team.member % 4); column < row.dim; column += kLanes) {
    const Quad gradient = row.gradient(column, row.update.decays() ? row.weights(column) : Quad{});
    for (int i = 0; i < 4; ++i) {
      if (column + i < row.dim) lanes.at[i] += gradient.at[i] * gradient.at[i];
    }
  }
  for (int distance = 2; distance > 0; distance /= 2) {
    for (float& lane : lanes.at) lane += __shfl_xor_sync(team.lanes(), lane, distance);
  }
  return (lanes.at[0] + lanes.at[2]) + (lanes.at[1] + lanes.at[3]);
}

inline void update_rowwise(const Row& row, const Team& team) {
  float state = row.is_new ? 0.0f : *row.slot.state;
  const float rate = row.update.rowwise_rate(state, sum_squares(row, team), row.dim);
  __syncwarp(team.lanes());  // All have read the old row.
  if (team.member == 0) *row.slot.state = state;
  for (int column = team.first_column(); column < row.dim; column += team.stride()) {
    Quad weights = row.weights(column);
    const Quad gradient = row.gradient(column, weights);
    RowUpdate::descend(weights.at, gradient.at, rate, 4);
    store(row.slot.weights, column, row.dim, weights);
  }
}

// A team per ID.
ZCH_KERNEL update_rows(Layout layout, StepTables tables, StepRows rows, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= layout.rows || rows.slots[team.row] == kNoSlot) return;
  const Segment& segment = layout.segment_of(team.row);
  const TableView& table = tables.views[segment.table];
  const Row row{tables.updates[segment.table],
                tables.initializers[segment.table],
                rows.ids[team.row],
                rows.is_new[team.row] != 0,
                int(segment.dim),
                table[rows.slots[team.row]],
                rows.gradients + segment.offset(team.row)};
  if (row.update.is_rowwise()) return update_rowwise(row, team);
  update_elementwise(row, (table.state_dim > 0) + (table.state_dim > table.dim), team);
}

}  // namespace zch::cuda
