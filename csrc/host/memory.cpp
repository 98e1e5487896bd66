#include "host/memory.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <vector>

#include "host/page_pool.hpp"

#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace zch {
namespace {

constexpr std::size_t kCachedBytes = std::size_t{256} << 20;

// Moves the pages themselves, where the system can. Returns whether it did.
bool remap([[maybe_unused]] char* from, [[maybe_unused]] std::size_t size,
           [[maybe_unused]] char* to, [[maybe_unused]] std::size_t new_size) {
#if defined(__linux__)
  if (mremap(from, size, new_size, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED) return true;
  munmap(to, new_size);
  throw std::bad_alloc();
#else
  return false;
#endif
}

bool is_pooled(std::size_t size) { return size >= kPoolFrom && size < kOwnPagesFrom; }

char* allocate(std::size_t size) {
  if (size >= kOwnPagesFrom) return map_huge_pages(size);
  if (size >= kPoolFrom) return pool_allocate(size);
  return static_cast<char*>(::operator new(size, std::align_val_t{kArrayUnit}));
}

void release(char* data, std::size_t size) {
  if (size >= kOwnPagesFrom) {
    munmap(data, size);
  } else if (size >= kPoolFrom) {
    pool_free(data, size);
  } else {
    ::operator delete(data, std::align_val_t{kArrayUnit});
  }
}

char* move_to_larger(char* data, std::size_t size, std::size_t new_size) {
  char* larger = allocate(new_size);
  if (size >= kOwnPagesFrom && remap(data, size, larger, new_size)) return larger;
  std::copy_n(data, size, larger);
  release(data, size);
  return larger;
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

Pages::~Pages() { release(data_, size_); }

void Pages::grow(std::size_t bytes) {
  // Spare room in the pool is resident, so arrays there grow in smaller steps.
  const std::size_t step = size_ / (is_pooled(size_) ? 8 : 4);
  bytes = round_up(std::max(bytes, size_ + step), kArrayUnit);
  if (bytes >= kOwnPagesFrom) bytes = round_up(bytes, kHugePage);
  char* grown = move_to_larger(data_, size_, bytes);
  if (bytes < kOwnPagesFrom) std::memset(grown + size_, 0, bytes - size_);
  data_ = grown;
  size_ = bytes;
}

void Pages::shrink(std::size_t bytes) noexcept {
  bytes = round_up(bytes, kArrayUnit);
  if (bytes >= kOwnPagesFrom) bytes = round_up(bytes, kHugePage);
  if (bytes >= size_) return;
  if (bytes >= kOwnPagesFrom) {
    if (munmap(data_ + bytes, size_ - bytes) == 0) size_ = bytes;
    return;
  }
  char* smaller = nullptr;
  try {
    if (bytes > 0) smaller = allocate(bytes);
  } catch (const std::bad_alloc&) {
    return;
  }
  std::copy_n(data_, bytes, smaller);
  if (is_pooled(size_)) discard_pages(data_, size_);
  release(data_, size_);
  data_ = smaller;
  size_ = bytes;
}

std::unique_ptr<Pages> take_buffer(std::size_t bytes) {
  {
    std::lock_guard lock(cache->mutex);
    auto& buffers = cache->buffers;
    for (std::size_t i = buffers.size(); i-- > 0;) {
      if (buffers[i]->size() < bytes || buffers[i]->size() > 2 * bytes + kArrayUnit) continue;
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

void return_buffer(std::unique_ptr<Pages> buffer) noexcept {
  if (buffer->size() > kCachedBytes / 2) return;
  std::lock_guard lock(cache->mutex);
  try {
    cache->buffers.push_back(std::move(buffer));
  } catch (const std::bad_alloc&) {
    return;
  }
  cache->bytes += cache->buffers.back()->size();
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
