#include "failing_allocations.hpp"

#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdlib>
#include <new>

namespace {

std::atomic<bool> counting{false}, lasting{false};
std::atomic<long> asked{0}, chosen{0};
std::uintptr_t code_start = 0, code_end = UINTPTR_MAX;

bool fails(const void* caller) {
  const auto address = reinterpret_cast<std::uintptr_t>(caller);
  if (!counting || address < code_start || address >= code_end) return false;
  const long number = ++asked;
  return chosen > 0 && (lasting ? number >= chosen : number == chosen);
}

void* allocate(std::size_t size, std::size_t alignment, const void* caller) {
  void* memory = nullptr;
  if (fails(caller) || posix_memalign(&memory, alignment, size ? size : 1) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

#define CALLER __builtin_return_address(0)

void fail_allocations(long nth, bool for_good) {
  asked = 0, chosen = nth, lasting = for_good;
  counting = true;
}

long stop_failing_allocations() {
  counting = false;
  return asked;
}

void fail_only_within(std::uintptr_t start, std::uintptr_t end) {
  code_start = start, code_end = end;
}

void* operator new(std::size_t size) { return allocate(size, 16, CALLER); }
void* operator new[](std::size_t size) { return allocate(size, 16, CALLER); }
void* operator new(std::size_t size, const std::nothrow_t&) noexcept {
  return fails(CALLER) ? nullptr : std::malloc(size ? size : 1);
}
void* operator new(std::size_t size, std::align_val_t alignment) {
  return allocate(size, std::size_t(alignment) < 16 ? 16 : std::size_t(alignment), CALLER);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete[](void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
void operator delete[](void* memory, std::size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { std::free(memory); }

#if defined(__linux__)
void* mmap(void* at, std::size_t size, int protection, int flags, int file, off_t offset) noexcept {
  if (fails(CALLER)) return errno = ENOMEM, MAP_FAILED;
  return real<decltype(mmap)>("mmap")(at, size, protection, flags, file, offset);
}

void* mremap(void* from, std::size_t size, std::size_t new_size, int flags, ...) noexcept {
  if (fails(CALLER)) return errno = ENOMEM, MAP_FAILED;
  va_list rest;
  va_start(rest, flags);
  void* to = flags & MREMAP_FIXED ? va_arg(rest, void*) : nullptr;
  va_end(rest);
  return real<decltype(mremap)>("mremap")(from, size, new_size, flags, to);
}
#endif
