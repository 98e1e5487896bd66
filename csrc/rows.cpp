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

const float* Rows::row_or_stand_in(const Id& id, Slot slot, bool zero_missing, float* room) const {
  if (slot != kNoSlot) return weights_at(slot);
  if (zero_missing) {
    std::fill_n(room, dim_, 0.0f);
  } else {
    initializer_.fill(id, room, dim_);
  }
  return room;
}

void Rows::read(std::span<const Id> ids, std::span<const Slot> slots, bool zero_missing,
                float* out) const {
  check_slots(slots, kNoSlot);
  for_rows(slots.size(), dim_, [&](std::size_t begin, std::size_t end) {
    const std::size_t dim = dim_;
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kRowsAhead < end) prefetch_weights(slots[i + kRowsAhead]);
      float* to = out + i * dim;
      const float* row = row_or_stand_in(ids[i], slots[i], zero_missing, to);
      if (row != to) copy_floats(to, row, dim);
    }
  });
}

void Rows::read_bags(std::span<const Id> ids, std::span<const Slot> slots,
                     std::span<const std::int32_t> inverse, std::span<const std::int32_t> starts,
                     bool zero_missing, float* out) const {
  check_slots(slots, kNoSlot);
  const Segments bags{{nullptr, slots.size(), dim_}, inverse, starts, nullptr};
  bags.check();
  for_rows(bags.size(), bags.floats_each(), [&](std::size_t begin, std::size_t end) {
    const std::size_t dim = dim_, stop = starts[end];
    alignas(64) float room[kMaxDim];
    for (std::size_t bag = begin; bag < end; ++bag) {
      float* __restrict sum = out + bag * dim;
      const std::size_t first = starts[bag], last = starts[bag + 1];
      if (first == last) std::fill_n(sum, dim, 0.0f);
      for (std::size_t p = first; p < last; ++p) {
        if (p + 3 * kRowsAhead < stop) prefetch_line(&slots[inverse[p + 3 * kRowsAhead]]);
        if (p + kRowsAhead < stop) prefetch_weights(slots[inverse[p + kRowsAhead]]);
        const float* row = row_or_stand_in(ids[inverse[p]], slots[inverse[p]], zero_missing, room);
        if (p == first) {
          copy_floats(sum, row, dim);
        } else {
          for (std::size_t j = 0; j < dim; ++j) sum[j] += row[j];
        }
      }
    }
  });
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
