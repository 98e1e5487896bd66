// Records as streams and files hold them: by bucket, then by ID. See zch/core/records.py.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "common/hash.hpp"

namespace zch::chunks {

using Int64s = std::span<const std::int64_t>;

// A line of pending counts is (id, count, last step, last clock); one of usage lacks the ID.
inline constexpr std::size_t kPendingWidth = 4, kUsageWidth = 3, kCountersWidth = 4;

struct BucketRange {
  std::int64_t start, stop;
  bool holds(std::int64_t bucket) const { return start <= bucket && bucket < stop; }
};

struct Chunk {
  Int64s ids, usage, pending, counters, whole;
};

struct Limits {
  BucketRange buckets;
  std::int64_t count, step, clock, counter;
  bool removals;  // Whether a pending line may be all zeros after its ID.
};

// Throws std::invalid_argument for a value that no store within `limits` could hold.
void check(const Chunk& chunk, const Limits& limits);

// One save's records, in any order.
struct Layer {
  Int64s ids, pending;
};

// Finds each ID's last version, by bucket and then by ID. The result is the positions in the
// layers' rows end to end, and those in their pending lines. `first_layers` has an entry for each
// bucket from `first_bucket` on, and earlier layers do not count in that bucket.
std::array<std::vector<std::int64_t>, 2> last_versions(std::span<const Layer> layers,
                                                       std::int64_t first_bucket,
                                                       Int64s first_layers, bool keep_removals);

// Copies the lines at `positions` of the sources end to end.
void gather(std::span<const std::span<const std::byte>> sources, std::size_t line_bytes,
            Int64s positions, std::byte* out);

}  // namespace zch::chunks
