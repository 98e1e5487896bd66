// Keys are cut into *tiles*. Each is the work of a block of one warp, which takes it in order.
#pragma once

#include "cuda/threads.hpp"

namespace zch::cuda {

inline constexpr Index kTile = 1024;
inline constexpr int kMostDigitBits = 11;

// Positions, each with its key.
struct Entries {
  Index size;
  Index* keys;
  std::int32_t* positions;

  Index tile_begin() const { return blockIdx.x * kTile; }
  Index tile_end() const { return std::min(size, tile_begin() + kTile); }
};

}  // namespace zch::cuda
