#pragma once

#include "common/hash.hpp"

namespace zch {

// What the host's index tells a GPU's map of one slot.
struct SlotChange {
  std::int64_t table;  // Its ordinal.
  std::int64_t slot;
  Id id;
  std::int64_t in_use;
};

}  // namespace zch
