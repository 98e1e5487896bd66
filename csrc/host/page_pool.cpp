#include "host/page_pool.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <new>
#include <set>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace zch {
namespace {

using Address = std::uintptr_t;

// The pool maps so much at a time and never unmaps it. Only the pages in use are resident.
constexpr std::size_t kRegion = 16 * kHugePage;

// The free runs of the pool. No two are adjacent. An array takes the smallest run that fits it,
// which fills the holes that growing arrays leave before any new page is touched.
class FreeRuns {
 public:
  struct Run {
    Address start, end;
  };

  // Returns 0 if no run is long enough.
  Address take(std::size_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) return 0;
    const auto [size, start] = *best;
    if (size == bytes) {
      erase({start, start + size});
    } else {
      change({start, start + size}, {start + bytes, start + size});
    }
    return start;
  }

  // Returns the run that it is now part of. Throws std::bad_alloc and then changes nothing.
  Run add(Run run) {
    const auto next = ends_.lower_bound(run.end);
    const bool joins_next = next != ends_.end() && next->first == run.end;
    const bool joins_previous = next != ends_.begin() && std::prev(next)->second == run.start;
    const Run joined{joins_previous ? std::prev(next)->first : run.start,
                     joins_next ? next->second : run.end};
    if (joins_previous) {
      if (joins_next) erase({run.end, joined.end});
      change({joined.start, run.start}, joined);
    } else if (joins_next) {
      change({run.end, joined.end}, joined);
    } else {
      insert(run);
    }
    return joined;
  }

 private:
  static std::pair<std::size_t, Address> key(Run run) { return {run.end - run.start, run.start}; }

  void insert(Run run) {
    ends_.emplace(run.start, run.end);
    try {
      by_size_.insert(key(run));
    } catch (const std::bad_alloc&) {
      ends_.erase(run.start);
      throw;
    }
  }

  void erase(Run run) {
    ends_.erase(run.start);
    by_size_.erase(key(run));
  }

  // Reuses the nodes, so it cannot fail.
  void change(Run from, Run to) {
    auto end = ends_.extract(from.start);
    end.key() = to.start, end.mapped() = to.end;
    ends_.insert(std::move(end));
    auto sized = by_size_.extract(key(from));
    sized.value() = key(to);
    by_size_.insert(std::move(sized));
  }

  std::map<Address, Address> ends_;  // By start.
  std::set<std::pair<std::size_t, Address>> by_size_;
};

struct Pool {
  std::mutex mutex;
  FreeRuns runs;
};

// Never destroyed, as arrays may be freed at exit. A forked child goes on with its parent's arrays,
// so no fork may happen in the middle of a change.
Pool* const pool = [] {
  const auto unlock = [] { pool->mutex.unlock(); };
  pthread_atfork([] { pool->mutex.lock(); }, unlock, unlock);
  return new Pool;
}();

}  // namespace

char* map_huge_pages(std::size_t bytes) {
  void* mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<Address>(mapped);
  const std::size_t skipped = round_up(address, kHugePage) - address;
  char* start = static_cast<char*>(mapped) + skipped;
  if (skipped > 0) munmap(mapped, skipped);
  munmap(start + bytes, kHugePage - skipped);
#if defined(__linux__)
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return start;
}

char* pool_allocate(std::size_t bytes) {
  std::lock_guard lock(pool->mutex);
  Address start = pool->runs.take(bytes);
  if (start == 0) {
    const auto region = reinterpret_cast<Address>(map_huge_pages(kRegion));
    try {
      pool->runs.add({region, region + kRegion});
    } catch (const std::bad_alloc&) {
      munmap(reinterpret_cast<void*>(region), kRegion);
      throw;
    }
    ASAN_POISON_MEMORY_REGION(reinterpret_cast<char*>(region), kRegion);
    start = pool->runs.take(bytes);
  }
  ASAN_UNPOISON_MEMORY_REGION(reinterpret_cast<char*>(start), bytes);
  return reinterpret_cast<char*>(start);
}

void pool_free(char* start, std::size_t bytes) noexcept {
  ASAN_POISON_MEMORY_REGION(start, bytes);
  const auto address = reinterpret_cast<Address>(start);
  const auto page_of = [](Address at) { return at / kHugePage * kHugePage; };
  std::lock_guard lock(pool->mutex);
  try {
    const auto run = pool->runs.add({address, address + bytes});
    // The run's other whole pages went back earlier.
    const Address first = std::max<Address>(round_up(run.start, kHugePage), page_of(address));
    const Address last = std::min<Address>(page_of(run.end), round_up(address + bytes, kHugePage));
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
  } catch (const std::bad_alloc&) {
    // With no memory to list the run, it stays out of use.
    discard_pages(start, bytes);
  }
}

void discard_pages(char* start, std::size_t bytes) noexcept {
  const std::size_t page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<Address>(start);
  const Address first = round_up(address, page), last = (address + bytes) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
}

}  // namespace zch
