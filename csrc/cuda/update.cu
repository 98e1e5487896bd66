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
  Index step;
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
    if (is_new) return initial_quad(initializer, id, column);
    return load_weights({slot.weights, initializer.is_bfloat16}, column, dim);
  }

  void store_weights(int column, const Quad& quad) const {
    if (!initializer.is_bfloat16) return store(slot.weights, column, dim, quad);
    const Dither dither(Dither::step_key(initializer.key, step), id);
    store_halves(slot.weights, column, dim, quad,
                 [&](float value, int at) { return dither.to_bfloat16(value, at); });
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
  Index step;
  Id id;
  bool is_new;
  int dim;
  SlotView slot;
  const float* summed;
};

inline void update_columns(const Row& row, float row_scale, const Team& team) {
  const int parts = state_rows(row.update.rule());
  for (int column = team.first_column(); column < row.dim; column += team.stride()) {
    Quad weights = row.weights(column), first{}, second{};
    if (parts > 0) first = row.state(0, column);
    if (parts > 1) second = row.state(1, column);
    const Quad gradient = row.gradient(column, weights);
    row.update.columns(weights.at, first.at, second.at, gradient.at, row_scale, 4);
    row.store_weights(column, weights);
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

// Updates the one float of a row-wise rule, and returns the row's scale.
inline float update_mean_squares(const Row& row, const Team& team) {
  float& stored = row.slot.state[state_rows(row.update.rule()) * row.dim];
  float state = row.is_new ? 0.0f : stored;
  const float scale = row.update.row_scale(state, sum_squares(row, team), row.dim);
  __syncwarp(team.lanes());  // All have read the old row.
  if (team.member == 0) stored = state;
  return scale;
}

// A team per ID.
ZCH_KERNEL update_rows(Layout layout, StepTables tables, StepRows rows, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= layout.rows || rows.slots[team.row] == kNoSlot) return;
  const Segment& segment = layout.segment_of(team.row);
  const TableView& table = tables.views[segment.table];
  const Row row{tables.updates[segment.table],
                tables.initializers[segment.table],
                tables.step,
                rows.ids[team.row],
                rows.is_new[team.row] != 0,
                int(segment.dim),
                table[rows.slots[team.row]],
                rows.gradients + segment.offset(team.row)};
  update_columns(row, is_rowwise(row.update.rule()) ? update_mean_squares(row, team) : 0.0f, team);
}

}  // namespace zch::cuda
