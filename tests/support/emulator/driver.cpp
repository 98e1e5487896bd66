// The calls of CUDA's driver that zch makes, so that the library can stand in for libcuda.so.1.
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string_view>

#include "grid.hpp"

namespace {

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidImage = 200,
  kNoContext = 201,
  kNotFound = 500
};

int the_context, the_module;
thread_local int pushed = 0;

}  // namespace

extern "C" {

int cuInit(unsigned) { return kSuccess; }
int cuDriverGetVersion(int* version) { return *version = 13000, kSuccess; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, kSuccess; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &the_context, kSuccess; }

int cuCtxPushCurrent(void* context) {
  return context == &the_context ? (++pushed, kSuccess) : kNoContext;
}

int cuCtxPopCurrent(void** context) {
  return pushed > 0 ? (--pushed, *context = &the_context, kSuccess) : kNoContext;
}

// Like new memory on the device, it holds garbage.
int cuMemHostAlloc(void** address, std::size_t bytes, unsigned) {
  if (!pushed) return kNoContext;
  if (bytes == 0) return kInvalidValue;
  if (!(*address = std::malloc(bytes))) return kOutOfMemory;
  return std::memset(*address, 0xa5, bytes), kSuccess;
}

int cuMemFreeHost(void* address) { return pushed ? (std::free(address), kSuccess) : kNoContext; }

// It runs what g++ made of the same source, and only looks whether this is a cubin.
int cuModuleLoadData(void** module, const char* image) {
  if (!pushed) return kNoContext;
  return std::string_view(image, 4) == "\177ELF" ? (*module = &the_module, kSuccess)
                                                 : kInvalidImage;
}

int cuModuleGetFunction(const void** function, void* module, const char* name) {
  if (module != &the_module) return kInvalidValue;
  for (const emulator::Kernel& kernel : emulator::kernels()) {
    if (std::string_view(name) == kernel.name) return *function = &kernel, kSuccess;
  }
  return kNotFound;
}

int cuLaunchKernel(const emulator::Kernel* kernel, unsigned blocks, unsigned blocks_y,
                   unsigned blocks_z, unsigned threads, unsigned threads_y, unsigned threads_z,
                   unsigned shared_bytes, void*, void** parameters, void** extra) {
  if (!pushed) return kNoContext;
  if (blocks_y * blocks_z * threads_y * threads_z != 1 || shared_bytes || extra)
    return kInvalidValue;
  static std::mutex one_at_a_time;
  const std::lock_guard held(one_at_a_time);
  static const char* first_seed = std::getenv("ZCH_EMULATOR_SEED");
  static unsigned seed = first_seed ? 1'000'003 * std::atoi(first_seed) : 0;
  return emulator::run({kernel, parameters, blocks, threads, ++seed}) ? kSuccess : kInvalidValue;
}

// How cuda-bindings finds the others.
int cuGetProcAddress_v2(const char* name, void** function, int, std::uint64_t, int*) {
#define OFFER(call) \
  if (std::string_view(name) == #call) return *function = reinterpret_cast<void*>(call), kSuccess;
  OFFER(cuInit)
  OFFER(cuDriverGetVersion)
  OFFER(cuDeviceGet)
  OFFER(cuDevicePrimaryCtxRetain)
  OFFER(cuCtxPushCurrent)
  OFFER(cuCtxPopCurrent)
  OFFER(cuMemHostAlloc)
  OFFER(cuMemFreeHost)
  OFFER(cuModuleLoadData)
  OFFER(cuModuleGetFunction)
  OFFER(cuLaunchKernel)
  return *function = nullptr, kNotFound;
}
}
