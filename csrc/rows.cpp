#include "rows.hpp"

#include <stdexcept>

#include "threads.hpp"

namespace zch {
namespace {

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

template <class IndexOf>
void Rows::read_each(std::span<const Id> ids, std::span<const Slot> slots, std::size_t size,
                     const IndexOf& index_of, bool zero_missing, float* out) const {
  check_slots(slots, kNoSlot);
  for_rows(size, dim_, [&](std::size_t begin, std::size_t end) {
    const std::size_t dim = dim_;
    constexpr std::size_t kPiece = 512;
    for (std::size_t first = begin; first < end; first += kPiece) {
      // The slots first, so that no fetch of a row waits for its slot.
      Slot own[kPiece + kRowsAhead];
      const std::size_t known = std::min(kPiece + kRowsAhead, end - first);
      for (std::size_t i = 0; i < known; ++i) own[i] = slots[index_of(first + i)];
      for (std::size_t i = 0; i < std::min(kPiece, known); ++i) {
        if (i + kRowsAhead < known && own[i + kRowsAhead] != kNoSlot) {
          prefetch_bytes(weights_at(own[i + kRowsAhead]), 4 * dim);
        }
        float* row = out + (first + i) * dim;
        if (own[i] != kNoSlot) {
          copy_floats(row, weights_at(own[i]), dim);
        } else if (zero_missing) {
          std::fill_n(row, dim, 0.0f);
        } else {
          initializer_.fill(ids[index_of(first + i)], row, dim);
        }
      }
    }
  });
}

void Rows::read(std::span<const Id> ids, std::span<const Slot> slots, bool zero_missing,
                float* out) const {
  read_each(ids, slots, slots.size(), [](std::size_t i) { return i; }, zero_missing, out);
}

void Rows::read(std::span<const Id> ids, std::span<const Slot> slots,
                std::span<const std::int32_t> inverse, bool zero_missing, float* out) const {
  if (!all_within(inverse, 0, slots.size()))
    throw std::invalid_argument("an index is out of range");
  read_each(
      ids, slots, inverse.size(), [=](std::size_t i) { return inverse[i]; }, zero_missing, out);
}

template <class GradientOf>
void Rows::apply_each(std::span<const Id> ids, std::span<const Slot> slots,
                      const std::uint8_t* fresh, std::size_t floats_each,
                      const GradientOf& gradient_of, const Hyperparameters& hyperparameters) {
  check_slots(slots, kNoSlot);
  for_rows(slots.size(), floats_each, [&](std::size_t begin, std::size_t end) {
    const RowUpdate update(rule_, hyperparameters);
    const std::size_t dim = dim_;
    alignas(64) float scratch[kMaxDim], room[kMaxDim];
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kRowsAhead < end && slots[i + kRowsAhead] != kNoSlot) {
        prefetch_bytes(weights_at(slots[i + kRowsAhead]), 4 * dim);
        prefetch_bytes(state_at(slots[i + kRowsAhead]), 4 * state_dim_);
      }
      if (slots[i] == kNoSlot) continue;
      float* weights = weights_at(slots[i]);
      float* state = state_at(slots[i]);
      if (fresh[i]) {
        initializer_.fill(ids[i], weights, dim);
        std::fill_n(state, state_dim_, 0.0f);
      }
      update(weights, state, gradient_of(i, room), scratch, dim);
    }
  });
}

void Rows::apply(std::span<const Id> ids, std::span<const Slot> slots, const std::uint8_t* fresh,
                 const float* gradients, const Hyperparameters& hyperparameters) {
  const auto row = [=, dim = dim_](std::size_t i, float*) { return gradients + i * dim; };
  apply_each(ids, slots, fresh, dim_, row, hyperparameters);
}

void Rows::apply(std::span<const Id> ids, std::span<const Slot> slots, const std::uint8_t* fresh,
                 const Segments& gradients, const Hyperparameters& hyperparameters) {
  gradients.check();
  if (gradients.size() != slots.size() || gradients.rows.dim != dim_) {
    throw std::invalid_argument("the gradients have the wrong shape");
  }
  const auto sum = [=](std::size_t i, float* room) { return gradients.sum(i, room); };
  apply_each(ids, slots, fresh, gradients.floats_each(), sum, hyperparameters);
}

void Rows::copy_out(std::span<const Slot> slots, float* weights, float* state) const {
  check_slots(slots, 0);
  for_rows(slots.size(), dim_, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kRowsAhead < end) prefetch_bytes(weights_at(slots[i + kRowsAhead]), 4 * dim_);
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
