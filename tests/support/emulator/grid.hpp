#pragma once

#include <utility>

#include "cuda.hpp"

namespace emulator {

struct Launch {
  const Kernel* kernel;
  void** parameters;
  unsigned blocks, threads, seed;
};

// One at a time. False if the shape is one that no GPU, or not this emulator, would take.
bool run(const Launch& launch);

}  // namespace emulator
