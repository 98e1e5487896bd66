#include "host/spill_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "common/hash.hpp"
#include "host/page_pool.hpp"

namespace zch {
namespace {

using Checksum = std::uint32_t;

constexpr std::size_t kLargeSector = 4096;
constexpr std::size_t kStagingBytes = 2 << 20;  // It holds the longest run, with the largest row.
constexpr std::size_t kRunBytes = 256 << 10;
constexpr std::size_t kGapBytes = 4096;  // To read over so many costs less than another request.

// It follows the offset too, so neither zeros nor a row that went to the wrong place will pass.
Checksum checksum_of(const std::byte* row, std::size_t bytes, std::uint64_t offset) {
  std::uint64_t sum = 0;
  for (std::size_t at = 0; at < bytes; at += 8) {
    std::uint64_t word = 0;
    bytes - at >= 8 ? std::memcpy(&word, row + at, 8) : std::memcpy(&word, row + at, 4);
    sum += mix(word ^ (offset + at + 1) * 0x9e3779b97f4a7c15ULL);
  }
  return sum ^ sum >> 32;
}

std::size_t rows_per_sector(std::size_t bytes, std::size_t sector) {
  return std::max<std::size_t>(1, sector / (bytes + sizeof(Checksum)));
}

// Where the file system cannot do that, the page cache is used after all.
void bypass_page_cache([[maybe_unused]] int descriptor) {
#if defined(O_DIRECT)
  fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_DIRECT);
#elif defined(F_NOCACHE)
  fcntl(descriptor, F_NOCACHE, 1);
#endif
}

}  // namespace

SpillFile::SpillFile(int descriptor, std::string directory)
    : descriptor_(-1), directory_(std::move(directory)), memory_(kStagingBytes + kLargeSector) {
  const auto address = reinterpret_cast<std::uintptr_t>(memory_.data());
  staging_ = memory_.data() + (round_up(address, kLargeSector) - address);
  bypass_page_cache(descriptor);
  int error = DiskQueue::run_one(descriptor, {0, staging_, sector_}, true);
  if (error == EINVAL) {
    error = DiskQueue::run_one(descriptor, {0, staging_, sector_ = kLargeSector}, true);
  }
  check(error, true);
  if ((descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) < 0) check(errno, true);
}

std::uint64_t SpillFile::offset_of(std::size_t row, std::size_t bytes, std::size_t sector) {
  const std::size_t together = rows_per_sector(bytes, sector), stored = bytes + sizeof(Checksum);
  return row / together * round_up(stored, sector) + row % together * stored;
}

std::uint64_t SpillFile::size_of(std::size_t rows, std::size_t bytes, std::size_t sector) {
  return offset_of(round_up(rows, rows_per_sector(bytes, sector)), bytes, sector);
}

// It writes zeros, as small writes into space that is only reserved are ten times as slow.
std::uint64_t SpillFile::allocate(std::uint64_t bytes) {
  const auto reused = released_.find(bytes);
  const std::uint64_t offset = reused == released_.end() ? end_ : reused->second;
  std::memset(staging_, 0, std::min<std::uint64_t>(bytes, kStagingBytes));
  for (std::uint64_t done = 0; done < bytes; done += kStagingBytes) {
    const std::size_t size = std::min<std::uint64_t>(bytes - done, kStagingBytes);
    if (const int error = DiskQueue::run_one(descriptor_, {offset + done, staging_, size}, true)) {
      std::ignore = ftruncate(descriptor_, end_);  // Others on a full disk need the space more.
      check(error, true);
    }
  }
  reused == released_.end() ? void(end_ += round_up(bytes, kLargeSector))
                            : void(released_.erase(reused));
  return offset;
}

void SpillFile::release(std::uint64_t offset, std::uint64_t bytes) noexcept {
#if defined(__linux__)
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset,
            round_up(bytes, kLargeSector));
#endif
  try {
    released_.emplace(bytes, offset);
  } catch (const std::bad_alloc&) {  // The hole then stays one.
  }
}

// Joins the first rows into runs of sectors, as far as the staging area goes. Returns how many.
std::size_t SpillFile::gather_requests(std::span<const Transfer> rows, bool writes) {
  requests_.clear(), shared_sectors_.clear();
  std::size_t staged = 0, count = 0;
  for (; count < rows.size(); ++count) {
    const auto [offset, _, bytes] = rows[count];
    const std::uint64_t begin = offset / sector_ * sector_;
    const std::uint64_t end = round_up(offset + bytes + sizeof(Checksum), sector_);
    DiskQueue::Request* last = requests_.empty() ? nullptr : &requests_.back();
    const std::uint64_t last_end = last ? last->offset + last->bytes : 0;
    if (last && end <= last_end) continue;  // Its sector is there already.
    const bool joins =
        last && last->bytes < kRunBytes && begin <= last_end + (writes ? 0 : kGapBytes);
    const std::size_t more = end - (joins ? last_end : begin);
    if (staged + more > kStagingBytes) break;
    joins ? void(last->bytes += more) : requests_.push_back({begin, staging_ + staged, more});
    if (writes && rows_per_sector(bytes, sector_) > 1) {
      DiskQueue::Request* shared = shared_sectors_.empty() ? nullptr : &shared_sectors_.back();
      const bool follows = shared && shared->offset + shared->bytes == begin;
      follows ? void(shared->bytes += more)
              : shared_sectors_.push_back({begin, staging_ + staged, more});
    }
    staged += more;
  }
  if (writes) std::memset(staging_, 0, staged);
  return count;
}

void SpillFile::move(std::span<Transfer> rows, bool writes) {
  std::ranges::sort(rows, {}, &Transfer::offset);
  while (!rows.empty()) {
    const auto part = rows.first(gather_requests(rows, writes));
    check(queue_.run(descriptor_, writes ? shared_sectors_ : requests_, false), false);
    auto request = requests_.begin();
    for (const auto [offset, row, bytes] : part) {
      while (offset >= request->offset + request->bytes) ++request;
      std::byte* stored = request->data + (offset - request->offset);
      writes ? std::memcpy(stored, row, bytes) : std::memcpy(row, stored, bytes);
      const Checksum checksum = checksum_of(stored, bytes, offset);
      if (writes) {
        std::memcpy(stored + bytes, &checksum, sizeof checksum);
      } else if (std::memcmp(stored + bytes, &checksum, sizeof checksum) != 0) {
        fail("is damaged: the row at byte " + std::to_string(offset) +
             " fails its checksum. Check the disk, and start again from a checkpoint or the "
             "journal");
      }
    }
    if (writes) check(queue_.run(descriptor_, requests_, true), true);
    rows = rows.subspan(part.size());
  }
}

void SpillFile::check(int error, bool writes) const {
  if (!error) return;
  const bool is_full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  fail((writes ? "cannot be written: " : "cannot be read: ") +
       std::generic_category().message(error) +
       (is_full ? ". Free some of that disk, or give the tables a capacity, and try again"
                : ". Check the disk; if it has lost rows, start again from a checkpoint or the "
                  "journal"));
}

void SpillFile::fail(const std::string& what) const {
  throw SpillError("the spill file in " + directory_ + " " + what);
}

SpillFile::~SpillFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

void SpillFile::discard() noexcept {
  if (descriptor_ < 0) return;
  std::ignore = ftruncate(descriptor_, 0);
  close(std::exchange(descriptor_, -1));
}

// A directory takes only read locks, which do not exclude each other. So each takes one, and then
// asks if there is another.
bool claim_buckets(int directory, std::uint32_t first, std::uint32_t count) {
#if defined(F_OFD_SETLK)
  constexpr int kSet = F_OFD_SETLK, kGet = F_OFD_GETLK;
#else
  constexpr int kSet = F_SETLK, kGet = F_GETLK;
#endif
  struct flock lock{};
  lock.l_type = F_RDLCK, lock.l_whence = SEEK_SET, lock.l_start = first, lock.l_len = count;
  if (fcntl(directory, kSet, &lock) != 0) return true;  // This file system has no locks.
  lock.l_type = F_WRLCK;
  return fcntl(directory, kGet, &lock) != 0 || lock.l_type == F_UNLCK;
}

}  // namespace zch
