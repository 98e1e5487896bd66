// One table of one shard on a GPU: its slots, and a map from ID to slot.
//
//     extent:  | weights of its slots | their optimizer state | their IDs | which are in use |
//     cells:   |  7  |  -  |  -  | 130 |  2  |  -  | ...
//
// The map only finds. It is open addressing over cells that each hold a slot, and a cell is a hit
// if its slot is in use and has the ID. So no ID is reserved, and no cell need be erased: that of
// an ID that has left just stops matching. The host rebuilds the map before three quarters of its
// cells are taken, so every search meets an empty one.
#pragma once

#include "common/extents.hpp"
#include "cuda/threads.hpp"

namespace zch::cuda {

struct SlotView {
  float *weights, *state;
  Id* id;
  std::uint8_t* in_use;
};

struct TableView {
  float* const* extents;
  Index capacity;  // The slots of all its extents.
  Index dim, state_dim;
  Slot* cells;
  Index cell_count;  // Zero while there is no map to search or to add to.
  Index secret;

  SlotView operator[](Slot slot) const {
    const Index slots = Index{1} << extent_shift(slot), at = slot & (slots - 1);
    float *weights = extents[extent_of(slot)], *state = weights + slots * dim;
    Id* ids = reinterpret_cast<Id*>(state + slots * state_dim);
    std::uint8_t* in_use = reinterpret_cast<std::uint8_t*>(ids + slots);
    return {weights + at * dim, state + at * state_dim, ids + at, in_use + at};
  }

  Slot find(Id id) const {
    if (cell_count == 0) return kNoSlot;
    for (Index cell = home_cell(id, secret, cell_count);; cell = next_cell(cell, cell_count)) {
      const Slot slot = cells[cell];
      if (slot == kNoSlot) return kNoSlot;
      const SlotView view = (*this)[slot];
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
