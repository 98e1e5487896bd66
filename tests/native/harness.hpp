// Just enough of a test framework, with random numbers that are the same on every platform.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/hash.hpp"

namespace zch::test {

struct Failure {
  std::string message;
};

#define CHECK(...)                                                                             \
  do {                                                                                         \
    if (!(__VA_ARGS__)) {                                                                      \
      throw ::zch::test::Failure{__FILE__ ":" + std::to_string(__LINE__) + ": " #__VA_ARGS__}; \
    }                                                                                          \
  } while (false)

template <class Error = std::invalid_argument>
bool throws(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error&) {
    return true;
  }
  return false;
}

void run(const std::string& name, const std::function<void()>& test);

// Runs `test` at each SIMD level and thread count. All must give the same result,
// which then enters the program's checksum.
void run_everywhere(const std::string& name, const std::function<std::uint64_t()>& test);

template <class T>
std::uint64_t hash_of(const std::vector<T>& values, std::uint64_t hash = 0) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(values.data());
  for (std::size_t i = 0; i < values.size() * sizeof(T); ++i) {
    hash = (hash ^ bytes[i]) * 0x100000001b3ULL;
  }
  return mix(hash + values.size());
}

// Unlike ==, it tells -0.0 from 0.0.
inline bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), 4 * a.size()) == 0);
}

class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(mix(seed)) {}

  std::uint64_t next() { return mix(state_ += 0x9e3779b97f4a7c15ULL); }
  std::size_t below(std::size_t end) { return next() % end; }

  // In [-1, 1), with a few denormals, which a flushing CPU would lose.
  std::vector<float> floats(std::size_t size) {
    std::vector<float> values(size);
    for (float& value : values) {
      const std::uint64_t bits = next();
      value = static_cast<std::int32_t>(bits >> 32) * 0x1p-31f;
      if (bits % 512 == 0) value *= 0x1p-130f;
    }
    return values;
  }

  template <class T>
  void shuffle(std::vector<T>& values) {
    for (std::size_t i = values.size(); i > 1; --i) std::swap(values[i - 1], values[below(i)]);
  }

 private:
  std::uint64_t state_;
};

void test_batch();
void test_changes();
void test_engine();
void test_failed_allocations();
void test_index();
void test_index_bytes();
void test_memory();
void test_pooling();
void test_reduce();
void test_changed_slots();
void test_rounding();
void test_rows();
void test_shard_index();
void test_share();
void test_spill();
void test_transfer();

}  // namespace zch::test
