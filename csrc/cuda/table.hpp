// One table of one shard on a GPU: its slots, and a map from ID to slot.
//
//     extent:  | weights of its slots | their optimizer state | their IDs | which are in use |
//     cells:   |  7  |  -  |  -  | 130 |  2  |  -  | ...
//
// The map only finds. It is open addressing over cells that each hold a slot, and a cell is a hit
// if its slot is in use and has the ID. So no ID is reserved, and no cell need be erased: that of
// an ID that has left just stops matching. The host rebuilds the map before three quarters of its
// cells are taken, so every search meets an empty one.
//
// With spill="host", the first two parts of each extent are in pinned host memory, which kernels
// reach over the bus. The GPU then has *frames* for some of the rows:
//
//     frames:  | weights of its frames | their optimizer state |
//     owners:  |  0  |  5  |  10  |  3  |
//
// A slot's row is in frame `slot mod frames` while it owns that, and else on the host. So every row
// can be reached at any time, and the frames change nothing but the speed.
#pragma once

#include "common/extents.hpp"
#include "common/row_pointer.hpp"
#include "cuda/threads.hpp"

namespace zch::cuda {

struct SlotView {
  float *weights, *state;
  Id* id;
  std::uint8_t* in_use;
};

struct TableView {
  float* const* extents;
  float* const* host_extents;  // Null unless the rows are on the host.
  Index capacity;              // The slots of all its extents.
  Index dim, state_dim, is_bfloat16;
  Slot* cells;
  Index cell_count;  // Zero while there is no map to search or to add to.
  Index secret;
  float* frames;
  Slot* owners;
  Index frame_count;

  Index words() const { return words_of_row(dim, is_bfloat16); }
  Index frame_of(Slot slot) const { return std::uint32_t(slot) % std::uint32_t(frame_count); }

  // Wherever its row is.
  SlotView operator[](Slot slot) const {
    const SlotView view = at_home(slot);
    if (frame_count == 0 || owners[frame_of(slot)] != slot) return view;
    const SlotView frame = in_frame(frame_of(slot));
    return {frame.weights, frame.state, view.id, view.in_use};
  }

  SlotView at_home(Slot slot) const {
    const Index slots = Index{1} << extent_shift(slot), at = slot & (slots - 1);
    float* extent = extents[extent_of(slot)];
    float* weights = host_extents ? host_extents[extent_of(slot)] : extent;
    float* state = weights + slots * words();
    Id* ids = reinterpret_cast<Id*>(host_extents ? extent : state + slots * state_dim);
    std::uint8_t* in_use = reinterpret_cast<std::uint8_t*>(ids + slots);
    return {weights + at * words(), state + at * state_dim, ids + at, in_use + at};
  }

  SlotView in_frame(Index frame) const {
    return {frames + frame * words(), frames + frame_count * words() + frame * state_dim, nullptr,
            nullptr};
  }

  Slot find(Id id) const {
    if (cell_count == 0) return kNoSlot;
    for (Index cell = home_cell(id, secret, cell_count);; cell = next_cell(cell, cell_count)) {
      const Slot slot = cells[cell];
      if (slot == kNoSlot) return kNoSlot;
      const SlotView view = at_home(slot);
      if (*view.id == id && *view.in_use) return slot;
    }
  }

  // Threads may add at once, but none searches meanwhile.
  void add(Id id, Slot slot) const {
    Index cell = home_cell(id, secret, cell_count);
    while (atomicCAS(&cells[cell], kNoSlot, slot) != kNoSlot) cell = next_cell(cell, cell_count);
  }
};

}  // namespace zch::cuda
