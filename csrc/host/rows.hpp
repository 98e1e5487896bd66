// One table's weights and optimizer state on the host, addressed by slot.
// Const calls may overlap each other; the others need the table to themselves.
#pragma once

#include <span>

#include "common/hash.hpp"
#include "common/row_pointer.hpp"
#include "host/memory.hpp"
#include "host/spill_cache.hpp"

namespace zch {

// A trainer's rows have optimizer state. A replica keeps weights alone, in one of four dtypes.
enum class RowFormat { kTraining, kFloat32, kFloat16, kBfloat16, kInt8 };

// Where the engine keeps the rows: in `Rows`, in pages of a pool of tensors, in a GPU's extents, in
// pinned memory beside those, or in a SpillCache.
enum class RowHome { kHost, kPages, kExtents, kPinned, kSpilled };
inline constexpr std::size_t kPageRows = 64;

class Rows {
 public:
  // One slot's. Unless they are packed, the weights are plain floats.
  struct Row {
    float *weights, *state;
  };

  // Without a `cache`, those of another home stay empty, and only count its bytes. The weights of a
  // table that `is_bfloat16` read as such values, whatever the format.
  Rows(std::size_t dim, std::size_t state_dim, RowFormat format, RowHome home = RowHome::kHost,
       bool is_bfloat16 = false, std::shared_ptr<SpillCache> cache = nullptr);
  ~Rows();

  std::size_t dim() const { return dim_; }
  std::size_t state_dim() const { return state_dim_; }
  // Weights fill whole 32-bit words, and those in int8 end on their scale.
  std::size_t words() const { return words_; }
  bool holds_bfloat16() const { return format_ == RowFormat::kBfloat16; }
  std::size_t bytes_per_slot() const { return 4 * (words_ + state_dim_); }
  // What so many slots take of the engine's device, apart from a cache; and what they have beyond.
  std::size_t bytes_for(std::size_t slots) const;
  std::size_t spilled_bytes_for(std::size_t slots) const;

  void reserve(std::size_t slots);
  void shrink(std::size_t slots) noexcept;

  // The slot is reserved, and there is no cache.
  Row at(Slot slot) const {
    return {weights_.data() + slot * words_, state_.data() + slot * state_dim_};
  }
  // The same, of a row that the cache has pointed at.
  Row in_cache(float* row) const { return {row, row + words_}; }
  SpillCache* cache() const { return cache_.get(); }
  SpillCache::Table* spilled() const { return spilled_; }
  void unpack(const float* weights, float* out) const;

  // A null `state` is left out by `copy_out`, and stands for zeros in `copy_in`. All three throw
  // std::invalid_argument on a slot that is not reserved, and with a cache perhaps SpillError.
  void copy_out(std::span<const Slot> slots, float* weights, float* state) const;
  void copy_in(std::span<const Slot> slots, const float* weights, const float* state);
  // No slot is in both.
  void move(std::span<const Slot> from, std::span<const Slot> to);
  // `copy_in`, to rows that the cache has placed. It cannot fail.
  void copy_to(std::span<float* const> rows, const float* weights, const float* state);

 private:
  void pack(const float* row, float* out) const;
  void check_slots(std::span<const Slot> slots) const;
  template <class RowAt>
  void fill(std::size_t count, const RowAt& row_at, const float* weights, const float* state);

  std::size_t dim_, words_, state_dim_;
  RowFormat format_;
  RowHome home_;
  bool is_bfloat16_;
  PageArray<float> weights_, state_;
  std::size_t slots_ = 0;
  std::shared_ptr<SpillCache> cache_;
  SpillCache::Table* spilled_;
};

}  // namespace zch
