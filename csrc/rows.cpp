#include "rows.hpp"

#include <stdexcept>

#include "reduce.hpp"
#include "threads.hpp"

namespace zch {
namespace {

constexpr std::size_t kLookAhead = 12;
constexpr std::size_t kMaxDim = 16384;

}  // namespace

Rows::Rows(std::size_t dim, Rule rule, const Initializer& initializer)
    : dim_(dim), state_dim_(state_width(rule, dim)), rule_(rule), initializer_(initializer) {
  if (dim == 0 || dim > kMaxDim) throw std::invalid_argument("dim is out of range");
}

void Rows::reserve(std::size_t slots) {
  weights_.reserve(slots * dim_);
  state_.reserve(slots * state_dim_);
  slots_ = std::max(slots_, slots);
}

void Rows::check_slots(std::span<const Slot> slots, Slot lowest) const {
  if (!all_within(slots, lowest, slots_)) throw std::invalid_argument("a slot is out of range");
}

void Rows::read(std::span<const Id> ids, std::span<const Slot> slots, bool zero_missing,
                float* out) const {
  check_slots(slots, kNoSlot);
  for_rows(slots.size(), dim_, [&](std::size_t begin, std::size_t end) {
    const std::size_t dim = dim_;
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kLookAhead < end && slots[i + kLookAhead] != kNoSlot) {
        prefetch_bytes(weights_at(slots[i + kLookAhead]), 4 * dim);
      }
      float* row = out + i * dim;
      if (slots[i] != kNoSlot) {
        copy_floats(row, weights_at(slots[i]), dim);
      } else if (zero_missing) {
        std::fill_n(row, dim, 0.0f);
      } else {
        initializer_.fill(ids[i], row, dim);
      }
    }
  });
}

void Rows::apply(std::span<const Id> ids, std::span<const Slot> slots, const std::uint8_t* fresh,
                 const float* gradients, const Hyperparameters& hyperparameters) {
  check_slots(slots, kNoSlot);
  for_rows(slots.size(), dim_, [&](std::size_t begin, std::size_t end) {
    const RowUpdate update(rule_, hyperparameters);
    const std::size_t dim = dim_;
    float scratch[kMaxDim];
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kLookAhead < end && slots[i + kLookAhead] != kNoSlot) {
        prefetch_bytes(weights_at(slots[i + kLookAhead]), 4 * dim);
        prefetch_bytes(state_at(slots[i + kLookAhead]), 4 * state_dim_);
      }
      if (slots[i] == kNoSlot) continue;
      float* weights = weights_at(slots[i]);
      float* state = state_at(slots[i]);
      if (fresh[i]) {
        initializer_.fill(ids[i], weights, dim);
        std::fill_n(state, state_dim_, 0.0f);
      }
      update(weights, state, gradients + i * dim, scratch, dim);
    }
  });
}

void Rows::copy_out(std::span<const Slot> slots, float* weights, float* state) const {
  check_slots(slots, 0);
  for_rows(slots.size(), dim_, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kLookAhead < end) prefetch_bytes(weights_at(slots[i + kLookAhead]), 4 * dim_);
      copy_floats(weights + i * dim_, weights_at(slots[i]), dim_);
      if (state) copy_floats(state + i * state_dim_, state_at(slots[i]), state_dim_);
    }
  });
}

void Rows::copy_in(std::span<const Slot> slots, const float* weights, const float* state) {
  check_slots(slots, 0);
  for_rows(slots.size(), dim_, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      copy_floats(weights_at(slots[i]), weights + i * dim_, dim_);
      if (state) {
        copy_floats(state_at(slots[i]), state + i * state_dim_, state_dim_);
      } else {
        std::fill_n(state_at(slots[i]), state_dim_, 0.0f);
      }
    }
  });
}

}  // namespace zch
