#pragma once

#include <cstdint>
#include <random>

namespace zch {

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
