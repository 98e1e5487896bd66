#include "host/memory.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace zch {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
// Below this, a partly used huge page would be a large share of the array.
constexpr std::size_t kHugeFrom = 2 * kHugePage;
constexpr std::size_t kCachedBytes = std::size_t{256} << 20;

std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

char* map_aligned(std::size_t bytes, std::size_t alignment) {
  void* mapped =
      mmap(nullptr, bytes + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t skipped = round_up(address, alignment) - address;
  char* start = static_cast<char*>(mapped) + skipped;
  if (skipped > 0) munmap(mapped, skipped);
  munmap(start + bytes, alignment - skipped);
  return start;
}

struct BufferCache {
  std::mutex mutex;
  std::vector<std::unique_ptr<Pages>> buffers;  // Oldest first.
  std::size_t bytes = 0;
};

// Never destroyed, as arrays may be freed at exit. A forked child may inherit a held mutex.
BufferCache* cache = [] {
  pthread_atfork(nullptr, nullptr, [] { cache = new BufferCache; });
  return new BufferCache;
}();

}  // namespace

Pages::~Pages() {
  if (data_) munmap(data_, size_);
}

void Pages::reserve(std::size_t bytes) {
  if (bytes <= size_) return;
  bytes = std::max(bytes, size_ + size_ / 4);
  const std::size_t unit = bytes >= kHugeFrom ? kHugePage : sysconf(_SC_PAGESIZE);
  bytes = round_up(bytes, unit);
  char* grown = map_aligned(bytes, unit);
#if defined(__linux__)
  if (data_ && mremap(data_, size_, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, grown) == MAP_FAILED) {
    munmap(grown, bytes);
    throw std::bad_alloc();
  }
  if (unit == kHugePage) madvise(grown, bytes, MADV_HUGEPAGE);
#else
  if (data_) {
    std::memcpy(grown, data_, size_);
    munmap(data_, size_);
  }
#endif
  data_ = grown;
  size_ = bytes;
}

std::unique_ptr<Pages> take_buffer(std::size_t bytes) {
  {
    std::lock_guard lock(cache->mutex);
    auto& buffers = cache->buffers;
    for (std::size_t i = buffers.size(); i-- > 0;) {
      if (buffers[i]->size() < bytes || buffers[i]->size() > 2 * bytes) continue;
      auto buffer = std::move(buffers[i]);
      buffers.erase(buffers.begin() + i);
      cache->bytes -= buffer->size();
      return buffer;
    }
  }
  auto buffer = std::make_unique<Pages>();
  buffer->reserve(bytes + bytes / 8);  // The next batch may have a few more distinct IDs.
  return buffer;
}

void return_buffer(std::unique_ptr<Pages> buffer) {
  if (buffer->size() > kCachedBytes / 2) return;
  std::lock_guard lock(cache->mutex);
  cache->bytes += buffer->size();
  cache->buffers.push_back(std::move(buffer));
  while (cache->bytes > kCachedBytes) {
    cache->bytes -= cache->buffers.front()->size();
    cache->buffers.erase(cache->buffers.begin());
  }
}

void keep_freed_memory() {
#if defined(__GLIBC__)
  const char* tunables = std::getenv("GLIBC_TUNABLES");
  if (tunables && std::strstr(tunables, "glibc.malloc.")) return;
  if (std::getenv("MALLOC_MMAP_THRESHOLD_") || std::getenv("MALLOC_TRIM_THRESHOLD_")) return;
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
#endif
}

}  // namespace zch
