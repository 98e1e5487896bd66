// Writes rows that this core will not read again soon.
//
// An ordinary store first fetches the line that it overwrites. For an output beyond the cache that
// is a third of a copy's traffic, which a non-temporal store spares.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/lanes.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace zch {

// Below so many floats, an output is better left in the cache for its reader.
inline constexpr std::size_t kBypassFrom = 1 << 20;

// One per thread. Its rows are visible to others once it has been destroyed.
class RowWriter {
 public:
  explicit RowWriter(bool bypass_cache) : bypass_cache_(bypass_cache) {}
  RowWriter(const RowWriter&) = delete;

#if defined(__x86_64__)
  ~RowWriter() {
    if (bypass_cache_) _mm_sfence();
  }
#endif

  void copy(float* __restrict to, const float* __restrict from, std::size_t size) const {
#if defined(__x86_64__)
    // A part of a line would have to be merged in memory, which is far slower.
    if (bypass_cache_ && size % kLanes == 0 && reinterpret_cast<std::uintptr_t>(to) % 64 == 0) {
      for (std::size_t j = 0; j < size; j += 4) _mm_stream_ps(to + j, _mm_loadu_ps(from + j));
      return;
    }
#endif
    copy_floats(to, from, size);
  }

 private:
  [[maybe_unused]] bool bypass_cache_;
};

}  // namespace zch
