#include <cinttypes>
#include <cstdio>
#include <optional>

#include "harness.hpp"
#include "host/threads.hpp"

namespace zch::test {
namespace {

int passed = 0, failed = 0;
std::uint64_t checksum = 0;

void fail(const std::string& name, const std::string& reason) {
  ++failed;
  std::printf("FAILED %s (%s, %d threads): %s\n", name.c_str(), simd_name().c_str(), thread_count(),
              reason.c_str());
}

}  // namespace

void run(const std::string& name, const std::function<void()>& test) {
  try {
    test();
    ++passed;
  } catch (const Failure& failure) {
    fail(name, failure.message);
  } catch (const std::exception& error) {
    fail(name, error.what());
  }
}

void run_everywhere(const std::string& name, const std::function<std::uint64_t()>& test) {
  run(name, [&] {
    std::optional<std::uint64_t> first;
    for (const std::string& level : simd_names()) {
      set_simd(level);
      for (int threads : {1, 2, 5}) {
        set_thread_count(threads);
        const std::uint64_t result = test();
        CHECK(result == first.value_or(result));
        first = result;
      }
    }
    checksum = mix(checksum + *first);
  });
}

}  // namespace zch::test

int main() {
  using namespace zch::test;
  std::printf("SIMD levels:");
  for (const std::string& level : zch::simd_names()) std::printf(" %s", level.c_str());
  std::printf("\n");
  test_batch();
  test_changes();
  test_engine();
  test_index();
  test_index_bytes();
  test_memory();
  test_pooling();
  test_reduce();
  test_changed_slots();
  test_rounding();
  test_rows();
  test_shard_index();
  test_share();
  test_spill();
  test_transfer();
  test_failed_allocations();  // Last, as it leaves the heap in pieces.
  std::printf("checksum %016" PRIx64 "\n%d passed, %d failed\n", checksum, passed, failed);
  return failed > 0;
}
