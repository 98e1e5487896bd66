// IDs, slots and buckets, and the hash that leads from an ID to its bucket.
#pragma once

#include <cstdint>

namespace zch {

using Id = std::int64_t;
using Slot = std::int32_t;

inline constexpr Slot kNoSlot = -1;
inline constexpr std::uint32_t kBuckets = 768;

// The SplitMix64 finaliser. It is a bijection, so distinct IDs stay distinct.
constexpr std::uint64_t mix(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

constexpr std::uint64_t mix_id(Id id) { return mix(static_cast<std::uint64_t>(id)); }

// mixed mod 768, in steps that vectorize: 768 is 3 * 256, and 2^28 mod 3 is 1.
constexpr std::uint32_t bucket_of_mixed(std::uint64_t mixed) {
  const auto folded = static_cast<std::uint32_t>(((mixed >> 8) & 0xfffffff) + (mixed >> 36));
  return folded % 3 * 256 + (mixed & 255);
}

constexpr std::uint32_t bucket_of(Id id) { return bucket_of_mixed(mix_id(id)); }

}  // namespace zch
