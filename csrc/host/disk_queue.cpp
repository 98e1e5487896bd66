#include "host/disk_queue.hpp"

#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "host/threads.hpp"

#if defined(__linux__)
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#endif

namespace zch {

int DiskQueue::run_one(int descriptor, Request request, bool writes) {
  for (auto& [offset, data, bytes] = request; bytes > 0;) {
    const ssize_t done =
        writes ? pwrite(descriptor, data, bytes, offset) : pread(descriptor, data, bytes, offset);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return done < 0 ? errno : EIO;
    offset += done, data += done, bytes -= done;
  }
  return 0;
}

int DiskQueue::run(int descriptor, std::span<const Request> requests, bool writes) {
  if (requests.size() > 1 && has_context()) return run_queued(descriptor, requests, writes);
  std::atomic<int> error{0};
  parallel_for(requests.size(), 1, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end && !error; ++i) {
      if (const int failure = run_one(descriptor, requests[i], writes)) error = failure;
    }
  });
  return error;
}

#if defined(__linux__)

DiskQueue::~DiskQueue() {
  if (context_) syscall(SYS_io_destroy, context_);
}

bool DiskQueue::has_context() {
  if (!context_ && !was_refused_) was_refused_ = syscall(SYS_io_setup, kDepth, &context_) != 0;
  return !was_refused_;
}

int DiskQueue::run_queued(int descriptor, std::span<const Request> requests, bool writes) {
  constexpr std::size_t kEndedAtOnce = 8;   // A call for each would cost more than it gains.
  iocb blocks[kDepth], *submitted[kDepth];  // The kernel copies them as it takes them.
  io_event events[kDepth];
  int error = 0;
  // What the queue refuses or cuts short is done the plain way, which also gives its errno.
  const auto redo = [&](std::size_t i) {
    if (!error) error = run_one(descriptor, requests[i], writes);
  };
  for (std::size_t next = 0, under_way = 0; under_way > 0 || (!error && next < requests.size());) {
    const std::size_t count = error ? 0 : std::min(kDepth - under_way, requests.size() - next);
    for (std::size_t i = 0; i < count; ++i) {
      iocb& block = *(submitted[i] = &blocks[i]) = {};
      block.aio_data = next + i, block.aio_fildes = descriptor;
      block.aio_lio_opcode = writes ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD;
      block.aio_buf = reinterpret_cast<std::uintptr_t>(requests[next + i].data);
      block.aio_nbytes = requests[next + i].bytes, block.aio_offset = requests[next + i].offset;
    }
    if (count > 0) {
      const long taken = syscall(SYS_io_submit, context_, count, submitted);
      taken > 0 ? void((next += taken, under_way += taken)) : redo(next++);
    }
    if (under_way == 0) continue;
    const long ended = syscall(SYS_io_getevents, context_, std::min(under_way, kEndedAtOnce),
                               kDepth, events, nullptr);
    for (long i = 0; i < ended; ++i, --under_way) {  // None, if a signal came first.
      if (std::size_t(events[i].res) != requests[events[i].data].bytes) redo(events[i].data);
    }
  }
  return error;
}

#else

DiskQueue::~DiskQueue() = default;
bool DiskQueue::has_context() { return false; }
int DiskQueue::run_queued(int, std::span<const Request>, bool) { return ENOSYS; }

#endif

}  // namespace zch
