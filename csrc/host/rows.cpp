#include "host/rows.hpp"

#include <stdexcept>

#include "host/threads.hpp"

namespace zch {
namespace {

constexpr std::size_t kMaxDim = 16384;

// What a read needs of a table, by value, so that the loops keep it in registers.
struct Source {
  const float* weights;
  const Initializer* initializer;
  bool zero_missing;

  void prefetch(Slot slot, std::size_t dim) const {
    if (slot != kNoSlot) prefetch_bytes(weights + slot * dim, 4 * dim);
  }

  // The slot's row, or `room` with what stands in for it.
  const float* row(const Id& id, Slot slot, float* room, std::size_t dim) const {
    if (slot != kNoSlot) [[likely]]
      return weights + slot * dim;
    if (zero_missing) {
      std::fill_n(room, dim, 0.0f);
    } else {
      initializer->fill(id, room, dim);
    }
    return room;
  }
};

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
  const Source source{weights_.data(), &initializer_, zero_missing};
  for_rows_of(dim_, slots.size(), dim_, [=](std::size_t begin, std::size_t end, std::size_t dim) {
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kRowsAhead < end) source.prefetch(slots[i + kRowsAhead], dim);
      float* to = out + i * dim;
      const float* row = source.row(ids[i], slots[i], to, dim);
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
  const Source source{weights_.data(), &initializer_, zero_missing};
  for_rows_of(dim_, bags.size(), bags.floats_each(),
              [=](std::size_t begin, std::size_t end, std::size_t dim) {
                const std::size_t stop = starts[end];
                alignas(64) float room[kMaxDim];
                for (std::size_t bag = begin; bag < end; ++bag) {
                  float* __restrict sum = out + bag * dim;
                  const std::size_t first = starts[bag], last = starts[bag + 1];
                  if (first == last) std::fill_n(sum, dim, 0.0f);
                  for (std::size_t p = first; p < last; ++p) {
                    if (p + 3 * kRowsAhead < stop)
                      prefetch_line(&slots[inverse[p + 3 * kRowsAhead]]);
                    if (p + kRowsAhead < stop) source.prefetch(slots[inverse[p + kRowsAhead]], dim);
                    const float* row = source.row(ids[inverse[p]], slots[inverse[p]], room, dim);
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
  float *const all_weights = weights_.data(), *const all_state = state_.data();
  const std::size_t state_dim = state_dim_;
  for_rows_of(dim_, slots.size(), floats_each,
              [=, this](std::size_t begin, std::size_t end, std::size_t dim) {
                const RowUpdate update(rule_, hyperparameters);
                alignas(64) float scratch[kMaxDim], room[kMaxDim];
                for (std::size_t i = begin; i < end; ++i) {
                  if (i + kRowsAhead < end && slots[i + kRowsAhead] != kNoSlot) {
                    prefetch_bytes(all_weights + slots[i + kRowsAhead] * dim, 4 * dim);
                    prefetch_bytes(all_state + slots[i + kRowsAhead] * state_dim, 4 * state_dim);
                  }
                  if (slots[i] == kNoSlot) continue;
                  float* weights = all_weights + slots[i] * dim;
                  float* state = all_state + slots[i] * state_dim;
                  if (fresh[i]) {
                    initializer_.fill(ids[i], weights, dim);
                    std::fill_n(state, state_dim, 0.0f);
                  }
                  update(weights, state, gradient_of(i, room, dim), scratch, dim);
                }
              });
}

void Rows::apply(std::span<const Id> ids, std::span<const Slot> slots, const std::uint8_t* fresh,
                 const float* gradients, const Hyperparameters& hyperparameters) {
  const auto row = [=](std::size_t i, float*, std::size_t dim) { return gradients + i * dim; };
  apply_each(ids, slots, fresh, dim_, row, hyperparameters);
}

void Rows::apply(std::span<const Id> ids, std::span<const Slot> slots, const std::uint8_t* fresh,
                 const Segments& gradients, const Hyperparameters& hyperparameters) {
  gradients.check();
  if (gradients.size() != slots.size() || gradients.rows.dim != dim_) {
    throw std::invalid_argument("the gradients have the wrong shape");
  }
  const auto sum = [=](std::size_t i, float* room, std::size_t dim) {
    return gradients.sum(i, room, dim);
  };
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
