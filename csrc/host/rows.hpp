// One table's weights and optimizer state in host memory, addressed by slot.
// `read` and `copy_out` may overlap each other; every other call needs the table to itself.
#pragma once

#include <span>

#include "common/hash.hpp"
#include "common/initial.hpp"
#include "common/optimizers.hpp"
#include "host/memory.hpp"
#include "host/reduce.hpp"

namespace zch {

class Rows {
 public:
  Rows(std::size_t dim, Rule rule, const Initializer& initializer);

  std::size_t dim() const { return dim_; }
  std::size_t state_dim() const { return state_dim_; }

  void reserve(std::size_t slots);

  // An ID with kNoSlot reads its initial vector, or zeros.
  void read(std::span<const Id> ids, std::span<const Slot> slots, bool zero_missing,
            float* out) const;
  // The same as `read` and then `sum_segments` over `inverse`, in one pass.
  void read_bags(std::span<const Id> ids, std::span<const Slot> slots,
                 std::span<const std::int32_t> inverse, std::span<const std::int32_t> starts,
                 bool zero_missing, float* out) const;

  // Slots are distinct; kNoSlot is skipped. A `fresh` row first gets its ID's initial vector.
  void apply(std::span<const Id> ids, std::span<const Slot> slots, const std::uint8_t* fresh,
             const float* gradients, const Hyperparameters& hyperparameters);
  // The same, with each gradient summed just before it is applied, so that none goes to memory.
  void apply(std::span<const Id> ids, std::span<const Slot> slots, const std::uint8_t* fresh,
             const Segments& gradients, const Hyperparameters& hyperparameters);

  // A null `state` is left out by `copy_out`, and stands for zeros in `copy_in`.
  void copy_out(std::span<const Slot> slots, float* weights, float* state) const;
  void copy_in(std::span<const Slot> slots, const float* weights, const float* state);

 private:
  float* weights_at(Slot slot) const { return weights_.data() + slot * dim_; }
  float* state_at(Slot slot) const { return state_.data() + slot * state_dim_; }
  void check_slots(std::span<const Slot> slots, Slot lowest) const;
  template <class GradientOf>
  void apply_each(std::span<const Id> ids, std::span<const Slot> slots, const std::uint8_t* fresh,
                  std::size_t floats_each, const GradientOf& gradient_of,
                  const Hyperparameters& hyperparameters);

  std::size_t dim_, state_dim_;
  Rule rule_;
  Initializer initializer_;
  std::size_t slots_ = 0;
  PageArray<float> weights_, state_;
};

}  // namespace zch
