// The scratch file of a SpillCache: checksummed rows, read and written past the page cache.
//
//     sector:  | row, checksum | row, checksum | ... |      or      | row ... | ... checksum |
//
// A disk moves whole sectors. Small rows share one, so to write one of them takes a read first.
// A larger row has its sectors to itself. The caller locks.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "host/disk_queue.hpp"

namespace zch {

// Its text names the directory and the remedy.
struct SpillError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class SpillFile {
 public:
  struct Transfer {
    std::uint64_t offset;
    float* row;
    std::size_t bytes;  // Without the checksum.
  };

  // It keeps a copy of the descriptor, of an empty file. All calls may throw SpillError.
  SpillFile(int descriptor, std::string directory);
  SpillFile(const SpillFile&) = delete;
  ~SpillFile();

  // Where a row lies among others of its size, and what so many take.
  static std::uint64_t offset_of(std::size_t row, std::size_t bytes, std::size_t sector);
  static std::uint64_t size_of(std::size_t rows, std::size_t bytes, std::size_t sector);
  std::size_t sector() const { return sector_; }

  // Returns the offset of so many bytes, which the disk has given.
  std::uint64_t allocate(std::uint64_t bytes);
  void release(std::uint64_t offset, std::uint64_t bytes) noexcept;

  // Both sort their argument. A failed write leaves the other rows as they were.
  void read(std::span<Transfer> rows) { move(rows, false); }
  void write(std::span<Transfer> rows) { move(rows, true); }

  // Frees the disk, even if a forked child still has the file open.
  void discard() noexcept;
  [[noreturn]] void fail(const std::string& what) const;

 private:
  void move(std::span<Transfer> rows, bool writes);
  std::size_t gather_requests(std::span<const Transfer> rows, bool writes);
  void check(int error, bool writes) const;

  int descriptor_;
  std::string directory_;
  std::size_t sector_ = 512;
  std::uint64_t end_ = 0;
  std::multimap<std::uint64_t, std::uint64_t> released_;  // Offsets, by size.
  DiskQueue queue_;
  std::vector<std::byte> memory_;
  std::byte* staging_;  // Within `memory_`, and aligned as the disk needs.
  std::vector<DiskQueue::Request> requests_, shared_sectors_;
};

// Marks some buckets of an open directory as this process's, until it closes the descriptor or
// ends. It leaves no file. False if another has marked any of them.
bool claim_buckets(int directory, std::uint32_t first, std::uint32_t count);

}  // namespace zch
