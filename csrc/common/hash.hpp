// IDs, buckets and the two hashes: the public `mix`, and a secret one for probing.
#pragma once

#include <cstdint>
#include <random>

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

// Anyone can invert `mix`, so positions in hash tables come from a key drawn per process.
// Without it, chosen IDs could share one probe chain. No result depends on the key.
class ProbeHash {
 public:
  static ProbeHash of_process() {
    static const ProbeHash hash;
    return hash;
  }

  std::uint64_t operator()(std::uint64_t bits) const {
    const auto product = static_cast<unsigned __int128>(bits ^ mask_) * factor_;
    return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64);
  }

 private:
  ProbeHash() {
    std::random_device device;
    const auto draw = [&] { return (std::uint64_t{device()} << 32) | device(); };
    mask_ = draw(), factor_ = draw() | 1;
  }

  std::uint64_t mask_, factor_;
};

}  // namespace zch
