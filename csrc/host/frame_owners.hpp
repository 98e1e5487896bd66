// Which rows a GPU keeps of tables that live in pinned host memory. csrc/cuda/table.hpp draws it.
//
// A table has some *frames* on the GPU, and a slot's row can be only in frame `slot mod frames`.
// The slots of a frame compete for it, as in a majority vote: a step's use of the owner counts for
// it, and of another against it. So a frame ends up with its hottest row, and needs no search.
#pragma once

#include "host/shard_index.hpp"

namespace zch {

class FrameOwners {
 public:
  struct Uses {
    std::uint64_t hits = 0, misses = 0;
  };

  // Tables go by their ordinals. Each frame starts with the slot of its own number.
  void resize(std::size_t table, std::size_t frames) {
    if (table >= tables_.size()) tables_.resize(table + 1);
    std::vector<Frame> fresh(frames);
    for (std::size_t frame = 0; frame < frames; ++frame) fresh[frame].owner = frame;
    tables_[table].frames = std::move(fresh);
  }

  Uses uses(std::size_t table) const {
    return table < tables_.size() ? tables_[table].uses : Uses{};
  }

  // For a plan that is committed: says of each ID whether it takes its frame. No two take one.
  void admit(const StepPlan& plan, std::uint8_t* takes) noexcept {
    std::fill_n(takes, plan.slots.size(), false);
    for (const StepPlan::Part& part : plan.parts) {
      if (std::size_t(part.table->ordinal) >= tables_.size()) continue;
      const std::size_t* starts = &plan.share->layout.starts[part.segment];
      admit(tables_[part.table->ordinal], plan.slots.span(starts[0], starts[1]), takes + starts[0]);
    }
  }

 private:
  static constexpr std::uint8_t kMostVotes = 15;

  struct Frame {
    Slot owner;
    std::uint8_t votes = 0;
    bool is_just_taken = false;
  };
  struct Table {
    std::vector<Frame> frames;
    Uses uses;
  };

  static void admit(Table& table, std::span<const Slot> slots, std::uint8_t* takes) {
    const std::uint32_t count = table.frames.size();
    if (count == 0)
      return void(table.uses.misses += slots.size() - std::ranges::count(slots, kNoSlot));
    for (std::size_t i = 0; i < slots.size(); ++i) {
      if (slots[i] == kNoSlot) continue;
      Frame& frame = table.frames[std::uint32_t(slots[i]) % count];
      ++(frame.owner == slots[i] ? table.uses.hits : table.uses.misses);
      if (frame.owner == slots[i]) {
        frame.votes += frame.votes < kMostVotes;
      } else if (frame.votes > 0) {
        --frame.votes;
      } else if (!frame.is_just_taken) {
        frame = {slots[i], 1, true}, takes[i] = true;
      }
    }
    for (std::size_t i = 0; i < slots.size(); ++i) {
      if (takes[i]) table.frames[std::uint32_t(slots[i]) % count].is_just_taken = false;
    }
  }

  std::vector<Table> tables_;
};

}  // namespace zch
