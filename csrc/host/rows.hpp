// One table's weights and optimizer state in host memory, addressed by slot.
// Const calls may overlap each other; the others need the table to themselves.
#pragma once

#include <span>

#include "common/hash.hpp"
#include "host/memory.hpp"

namespace zch {

// A trainer's rows have optimizer state. A replica keeps weights alone, in one of four dtypes.
enum class RowFormat { kTraining, kFloat32, kFloat16, kBfloat16, kInt8 };

// Where the engine keeps the rows: in `Rows`, in pages of a pool of tensors, or in a GPU's extents.
enum class RowHome { kHost, kPages, kExtents };
inline constexpr std::size_t kPageRows = 64;

class Rows {
 public:
  // Those of another home stay empty, and only count its bytes.
  Rows(std::size_t dim, std::size_t state_dim, RowFormat format, RowHome home = RowHome::kHost);

  std::size_t dim() const { return dim_; }
  std::size_t state_dim() const { return state_dim_; }
  // Weights fill whole 32-bit words, and those in int8 end on their scale.
  std::size_t bytes_per_slot() const { return 4 * (words_ + state_dim_); }
  // What so many slots take.
  std::size_t bytes_for(std::size_t slots) const;

  void reserve(std::size_t slots);
  void shrink(std::size_t slots) noexcept;

  // The slot is reserved. Unless they are packed, the weights are plain floats.
  float* weights(Slot slot) const { return weights_.data() + slot * words_; }
  float* state(Slot slot) const { return state_.data() + slot * state_dim_; }
  void unpack(Slot slot, float* out) const;

  // A null `state` is left out by `copy_out`, and stands for zeros in `copy_in`.
  // All three throw std::invalid_argument on a slot that is not reserved.
  void copy_out(std::span<const Slot> slots, float* weights, float* state) const;
  void copy_in(std::span<const Slot> slots, const float* weights, const float* state);
  // No slot is in both.
  void move(std::span<const Slot> from, std::span<const Slot> to);

 private:
  void pack(Slot slot, const float* row);
  void check_slots(std::span<const Slot> slots) const;

  std::size_t dim_, words_, state_dim_;
  RowFormat format_;
  RowHome home_;
  PageArray<float> weights_, state_;
  std::size_t slots_ = 0;
};

}  // namespace zch
