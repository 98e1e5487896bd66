// A shard's rows, of which the hot ones are in memory and the others in a file.
//
// A row is its weights and its optimizer state, as words that nothing here looks into. The cached
// rows of all tables lie in one ring. When room is needed, the oldest goes round again if it has
// been used since it last did, and else leaves: to the file, if it has changed. The ring has the
// part of the limit that the indexes leave.
//
// One rule makes pointers into it safe: no row moves or leaves while anyone has a `Hold`. So any
// thread may call. Whatever throws loses no row.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "common/hash.hpp"
#include "host/buffer.hpp"
#include "host/row_ring.hpp"
#include "host/spill_file.hpp"

namespace zch {

class SpillCache {
 public:
  static constexpr std::size_t kBytesPerSlot = 5;

  struct Table;
  struct Figures {
    std::uint64_t cached_bytes = 0, spilled_bytes = 0;
    std::uint64_t hits = 0, misses = 0;  // Of lookups.
  };
  // One table's slots in a call, where kNoSlot is passed over. Each has a line in the result.
  struct Part {
    Table* table;
    std::span<const Slot> slots;
    std::size_t first_line, weight_words;
  };
  struct Hold {
    std::size_t promised_bytes = 0;
    std::atomic<bool> is_revoked{false};
  };
  // The rows of a lookup are in the ring, under a hold, or else are copies.
  struct Found {
    std::shared_ptr<Hold> hold;
    Buffer<float> copies;
  };

  SpillCache(int descriptor, std::string directory, std::size_t limit);
  ~SpillCache();
  // Frees the disk. No call but `remove` works after it.
  void close() noexcept;

  Table* add(std::size_t words);
  void remove(Table* table) noexcept;
  void reserve(Table& table, std::size_t slots);
  void shrink(Table& table, std::size_t slots) noexcept;
  // Takes the disk's space for all reserved slots now, rather than when their rows first leave.
  void reserve_file();
  Figures figures(const Table& table);
  // What a row takes in the ring.
  static std::size_t entry_bytes(const Table& table);
  std::size_t used_bytes();

  // So much of the limit goes to a table's index, and so much to whatever else.
  void count_index(Table& table, std::size_t bytes) noexcept;
  void lend(std::size_t bytes) noexcept { lent_bytes_ = bytes; }

  // For a lookup: points `rows` at the weights, and keeps what it had to read if it can.
  Found find(std::span<const Part> parts, float** rows);
  // For a step, while no lookup is using its rows: it revokes all holds. Then it brings in these
  // rows and points `rows` at them, to be written. It leaves room for `new_bytes` more, and for the
  // indexes to grow.
  std::shared_ptr<Hold> prepare(std::span<const Part> parts, std::size_t new_bytes,
                                std::size_t index_growth, bool is_a_use, float** rows);
  // The same in its commit, for the slots that `are_new`. It needs no disk and no memory.
  void place(const Part& part, const std::uint8_t* are_new, float** rows) noexcept;

  // For saves and loads, with the rows end to end. They push no hot row out.
  void read(Table& table, std::span<const Slot> slots, float* rows);
  void write(Table& table, std::span<const Slot> slots, const float* rows);

 private:
  struct Miss {
    Table* table;
    Slot slot;
    float* row;
  };

  std::unique_lock<std::mutex> lock();
  bool is_in_a_fork() const { return getpid() != process_; }
  float* cached(const Table& table, Slot slot) const;
  float* admit(Table& table, Slot slot);
  void forget_from(Table& table, std::size_t slot) noexcept;

  std::shared_ptr<Hold> new_hold();
  bool is_held();
  std::size_t capacity() const;
  std::size_t taken() const;
  std::size_t lacking(std::size_t bytes) const;
  void make_room(std::size_t bytes);
  void turn(std::size_t bytes);
  void bring_in(std::span<const Part> parts, std::span<Miss> misses, std::size_t new_bytes,
                std::size_t index_growth);
  void keep(std::span<const Miss> misses, std::size_t bytes);

  std::uint64_t extent_for(Table& table, std::size_t slot);
  void read_file(std::span<const Miss> misses);
  void write_file(std::span<const Miss> misses);

  const pid_t process_ = getpid();
  const std::size_t limit_;
  std::atomic<std::size_t> index_bytes_{0}, lent_bytes_{0};
  std::mutex mutex_;
  SpillFile file_;
  RowRing ring_;
  std::vector<std::unique_ptr<Table>> tables_;  // By number, with gaps.
  std::vector<std::weak_ptr<Hold>> holds_;
  std::size_t first_gap_ = 0;
  // Holds have kept a lookup from making room. Until one can, lookups take copies and no holds.
  bool is_starved_ = false;
  bool is_closed_ = false;
};

}  // namespace zch
