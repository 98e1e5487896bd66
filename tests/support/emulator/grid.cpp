// Runs a kernel's grid on the CPU: blocks in a seeded random order, and each block's threads as
// fibers, which take turns at random from one barrier to the next.
//
// Under TSan each fiber counts as a thread of its own, ordered by nothing but the kernel's
// barriers, and two OS threads run blocks side by side. This file is built without a sanitizer, and
// with EMULATE_ASAN or EMULATE_TSAN to tell one of its switches.
#include "grid.hpp"

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>

#include "host/float_mode.hpp"

thread_local constinit Dim3 threadIdx{}, blockIdx{}, blockDim{}, gridDim{};

namespace emulator {
namespace {

constexpr unsigned kMostThreads = 256;
constexpr std::size_t kStackBytes = 256 << 10;

#ifdef EMULATE_TSAN
constexpr int kProcessors = 2;
void release(void* token) { __tsan_release(token); }
void acquire(void* token) { __tsan_acquire(token); }
#else
constexpr int kProcessors = 1;
void release(void*) {}
void acquire(void*) {}
#endif

struct Fiber {
  void* resume[5];  // For __builtin_setjmp: swapcontext makes a system call each time.
  ucontext_t* first_run = nullptr;
  const void* stack = nullptr;
  std::size_t stack_bytes = 0;
  void* in_tsan = nullptr;
};

[[gnu::noinline]] void jump(Fiber& to) {
  if (ucontext_t* context = std::exchange(to.first_run, nullptr)) setcontext(context);
  __builtin_longjmp(to.resume, 1);
}

// The first switch from the OS thread's own stack is how ASan tells where that is.
void arrive([[maybe_unused]] void* fake_stack, [[maybe_unused]] Fiber* previous) {
#ifdef EMULATE_ASAN
  __sanitizer_finish_switch_fiber(fake_stack, previous ? &previous->stack : nullptr,
                                  previous ? &previous->stack_bytes : nullptr);
#endif
}

[[gnu::noinline]] void switch_to(Fiber& from, Fiber& to, Fiber* came_from) {
  void* fake_stack = nullptr;
  if (__builtin_setjmp(from.resume) == 0) {
#ifdef EMULATE_ASAN
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
#endif
#ifdef EMULATE_TSAN
    __tsan_switch_to_fiber(to.in_tsan, __tsan_switch_to_fiber_no_sync);
#endif
    jump(to);
  }
  arrive(fake_stack, came_from);
}

// Threads that wait for each other.
struct Barrier {
  unsigned lanes, arrived = 0, rounds = 0;
  unsigned waiting[kMostThreads];
  // By the round's parity, as the quickest thread may be a round ahead of the slowest.
  std::uint64_t offers[2][32];
};

class Processor {
 public:
  void run(const Launch& launch, const std::vector<unsigned>& blocks, unsigned first) {
    const zch::IeeeFloatMode mode;
    current = this, launch_ = &launch, random_.seed(launch.seed + first);
    blockDim.x = launch.threads, gridDim.x = launch.blocks;
#ifdef EMULATE_TSAN
    scheduler_.in_tsan = __tsan_get_current_fiber();
#endif
    for (; made_ < launch.threads; ++made_) make(fibers_[made_], contexts_[made_]);
    for (std::size_t b = first; b < blocks.size(); b += kProcessors) run_block(blocks[b]);
  }

  const std::uint64_t* wait(Barrier& barrier, unsigned count, std::uint64_t offer, bool orders) {
    std::uint64_t* offers = barrier.offers[barrier.rounds % 2];
    offers[lane()] = offer;
    if (orders) release(offers);
    barrier.waiting[barrier.arrived++] = threadIdx.x;
    if (barrier.arrived == count) {
      for (unsigned i = 0; i < count; ++i) ready_[ready_count_++] = barrier.waiting[i];
      barrier.arrived = 0, ++barrier.rounds;
    }
    pause();
    if (orders) acquire(offers);
    return offers;
  }

  static inline thread_local Processor* current = nullptr;
  Barrier of_block, of_lanes[kMostThreads];  // The latter by the first thread of their mask.

 private:
  static void make(Fiber& fiber, ucontext_t& context) {
    void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED) fail("there is no memory for a thread's stack");
    getcontext(&context);
    // Stacks that began at one offset of their pages would all compete for a few cache sets.
    context.uc_stack = {stack, 0, kStackBytes - 192 * current->made_};
    makecontext(&context, [] { current->serve(); }, 0);
    fiber.first_run = &context, fiber.stack = stack, fiber.stack_bytes = kStackBytes;
#ifdef EMULATE_TSAN
    fiber.in_tsan = __tsan_create_fiber(0);
#endif
  }

  void run_block(unsigned block) {
    blockIdx.x = block, ended_ = 0, ready_count_ = launch_->threads;
    std::iota(ready_, ready_ + ready_count_, 0u);
    release(&ready_);
    while (ready_count_ > 0) {
      unsigned& chosen = ready_[std::uint64_t{random_()} * ready_count_ >> 31];
      threadIdx.x = std::exchange(chosen, ready_[ready_count_ - 1]);
      --ready_count_;
      switch_to(scheduler_, fibers_[threadIdx.x], nullptr);
    }
    acquire(&ended_);
    if (ended_ != launch_->threads) fail("threads wait at a barrier that others never reach");
  }

  // A fiber runs the same thread of one block after another.
  [[noreturn]] void serve() {
    arrive(nullptr, &scheduler_);
    for (;; pause()) {
      acquire(&ready_);
      launch_->kernel->run_thread(launch_->parameters);
      release(&ended_), ++ended_;
    }
  }

  // Not inlined, as a fiber may wake on another OS thread, whose threadIdx is elsewhere.
  [[gnu::noinline]] void pause() { switch_to(fibers_[threadIdx.x], scheduler_, &scheduler_); }

  const Launch* launch_;
  std::minstd_rand random_;
  Fiber scheduler_, fibers_[kMostThreads];
  ucontext_t contexts_[kMostThreads];
  unsigned made_ = 0, ended_, ready_[kMostThreads], ready_count_;
};

}  // namespace

std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

void fail(const char* what) {
  std::fprintf(stderr, "emulator: block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, what);
  std::abort();
}

void sync_block() { Processor::current->wait(Processor::current->of_block, blockDim.x, 0, true); }

const std::uint64_t* meet(unsigned lanes, std::uint64_t offer, bool orders_memory) {
  if (!(lanes >> lane() & 1)) fail("a thread is not in its own mask");
  Barrier& barrier = Processor::current->of_lanes[threadIdx.x - lane() + std::countr_zero(lanes)];
  if (barrier.arrived > 0 && barrier.lanes != lanes) fail("threads meet with different masks");
  barrier.lanes = lanes;
  return Processor::current->wait(barrier, std::popcount(lanes), offer, orders_memory);
}

bool run(const Launch& launch) {
  if (launch.blocks == 0 || launch.blocks > INT32_MAX || launch.threads > kMostThreads)
    return false;
  static Processor processors[kProcessors];
  std::vector<unsigned> blocks(launch.blocks);
  std::iota(blocks.begin(), blocks.end(), 0u);
  std::shuffle(blocks.begin(), blocks.end(), std::minstd_rand(launch.seed));
  if (kProcessors == 1) return processors[0].run(launch, blocks, 0), true;
  std::vector<std::jthread> threads;
  for (unsigned p = 0; p < std::min<unsigned>(kProcessors, launch.blocks); ++p) {
    threads.emplace_back([&, p] { processors[p].run(launch, blocks, p); });
  }
  return true;
}

}  // namespace emulator
