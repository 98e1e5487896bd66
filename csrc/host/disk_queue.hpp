// Many reads or writes of one file at once. An SSD is ten times as fast with its queue full.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace zch {

// It uses Linux's asynchronous calls, and the core's threads where there are none.
class DiskQueue {
 public:
  static constexpr std::size_t kDepth = 64;

  struct Request {
    std::uint64_t offset;
    std::byte* data;
    std::size_t bytes;
  };

  DiskQueue() = default;
  DiskQueue(const DiskQueue&) = delete;
  ~DiskQueue();

  // Returns 0, or the errno of one that failed. Either way, none is still under way.
  int run(int descriptor, std::span<const Request> requests, bool writes);
  // The same for one, at once.
  static int run_one(int descriptor, Request request, bool writes);

 private:
  bool has_context();
  int run_queued(int descriptor, std::span<const Request> requests, bool writes);

  unsigned long context_ = 0;
  bool was_refused_ = false;
};

}  // namespace zch
