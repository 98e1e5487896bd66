// Arrays of all sizes that grow and go in random order, from several threads.
#include <sys/mman.h>

#include <algorithm>
#include <future>

#include "harness.hpp"
#include "host/memory.hpp"
#include "host/page_pool.hpp"

namespace zch::test {
namespace {

using Bytes = PageArray<std::uint8_t>;

bool holds_only(const Bytes& array, std::size_t begin, std::size_t end, std::uint8_t value) {
  return std::all_of(array.data() + begin, array.data() + end, [=](auto x) { return x == value; });
}

// Each array is filled with a mark of its own, so an overlap or a lost copy shows.
void grow_and_free(std::uint8_t first_mark) {
  Random random(first_mark);
  std::vector<std::unique_ptr<Bytes>> arrays(40);
  for (int round = 0; round < 600; ++round) {
    const std::size_t at = random.below(arrays.size());
    const std::uint8_t mark = first_mark + at;
    if (!arrays[at] || random.below(3) == 0) arrays[at] = std::make_unique<Bytes>();
    Bytes& array = *arrays[at];
    const std::size_t old = array.capacity(), wanted = random.below(2 << random.below(23));
    array.reserve(wanted);
    CHECK(array.capacity() >= wanted && reinterpret_cast<std::uintptr_t>(array.data()) % 64 == 0);
    CHECK(holds_only(array, 0, old, mark) && holds_only(array, old, array.capacity(), 0));
    std::fill(array.data() + old, array.data() + array.capacity(), mark);
    if (random.below(4) > 0) continue;
    const std::size_t kept = random.below(array.capacity() + 1);
    array.shrink(kept);
    CHECK(array.capacity() >= kept && array.capacity() < kept + kHugePage);
    CHECK(holds_only(array, 0, array.capacity(), mark));
  }
}

void arrays_keep_apart() {
  auto other = std::async(std::launch::async, grow_and_free, 101);
  grow_and_free(1);
  other.get();
}

void small_arrays_share_pages() {
  std::vector<Bytes> arrays(1000);
  std::vector<std::uintptr_t> pages;
  for (Bytes& array : arrays) {
    array.reserve(100);
    pages.push_back(reinterpret_cast<std::uintptr_t>(array.data()) / 4096);
  }
  std::ranges::sort(pages);
  CHECK(std::unique(pages.begin(), pages.end()) - pages.begin() < 250);
}

void freed_memory_is_returned_and_reused() {
  constexpr std::size_t kArrays = 200, kEach = 100'000;
  const auto middle_of_many = [] {
    std::vector<Bytes> arrays(kArrays);
    for (Bytes& array : arrays) array.reserve(kEach);
    return reinterpret_cast<std::uintptr_t>(arrays[kArrays / 2].data());
  };
  const std::uintptr_t middle = middle_of_many();
  CHECK(middle_of_many() == middle);
#if defined(__linux__) && defined(__x86_64__)  // An emulator need not pass the advice on.
  unsigned char resident = 1;
  CHECK(mincore(reinterpret_cast<void*>(middle / kHugePage * kHugePage), 1, &resident) == 0);
  CHECK(resident % 2 == 0);
#endif
}

void buffers_are_recycled() {
  for (std::size_t bytes : {1, 5000, 5'000'000}) {
    auto buffer = take_buffer(bytes);
    const Pages* first = buffer.get();
    return_buffer(std::move(buffer));
    CHECK(take_buffer(bytes).get() == first);
  }
}

}  // namespace

void test_memory() {
  run("arrays keep apart", arrays_keep_apart);
  run("small arrays share pages", small_arrays_share_pages);
  run("freed memory is returned and reused", freed_memory_is_returned_and_reused);
  run("buffers are recycled", buffers_are_recycled);
}

}  // namespace zch::test
