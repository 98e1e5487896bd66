// One process-wide pool. Work is split so that no result depends on the number of threads.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>

#include "common/lanes.hpp"
#include "host/float_mode.hpp"
#include "host/simd.hpp"

namespace zch {

inline constexpr std::size_t kFloatsPerTask = 1 << 17;

int thread_count();
void set_thread_count(int count);

void run_in_pool(std::size_t size, std::size_t grain,
                 const std::function<void(std::size_t, std::size_t)>& task);

// Calls `task(begin, end)` on pieces of [0, size) of `grain` items or more. It needs no memory.
// The caller does all the work itself if another call has the pool. If tasks throw, one of their
// exceptions is rethrown once all have ended.
template <class Task>
void parallel_for(std::size_t size, std::size_t grain, const Task& task) {
  run_in_pool(size, grain, std::cref(task));  // A copy would go to the heap.
}

// Runs a numeric kernel over rows of `width` floats: threaded, vectorized and in IEEE mode.
template <class Kernel>
void for_rows(std::size_t rows, std::size_t width, const Kernel& kernel) {
  parallel_for(rows, std::max<std::size_t>(1, kFloatsPerTask / (width + 16)),
               [&](std::size_t begin, std::size_t end) {
                 IeeeFloatMode mode;
                 vectorized([&] { kernel(begin, end); });
               });
}

}  // namespace zch
