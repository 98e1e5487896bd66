#include "host/rows.hpp"

#include <cstring>
#include <stdexcept>

#include "common/extents.hpp"
#include "common/rounding.hpp"
#include "host/page_pool.hpp"
#include "host/reduce.hpp"
#include "host/threads.hpp"

namespace zch {
namespace {

// Packed rows lie in memory that is typed as floats.
using Half [[gnu::may_alias]] = std::uint16_t;
using Level [[gnu::may_alias]] = std::int8_t;

std::size_t words_for(std::size_t dim, RowFormat format) {
  if (format == RowFormat::kInt8) return (dim + 3) / 4 + 1;
  return format <= RowFormat::kFloat32 ? dim : (dim + 1) / 2;
}

}  // namespace

Rows::Rows(std::size_t dim, std::size_t state_dim, RowFormat format, RowHome home)
    : dim_(dim),
      words_(words_for(dim, format)),
      state_dim_(format == RowFormat::kTraining ? state_dim : 0),
      format_(format),
      home_(home) {}

std::size_t Rows::bytes_for(std::size_t slots) const {
  if (home_ == RowHome::kPages) return round_up(slots, kPageRows) * bytes_per_slot();
  if (home_ == RowHome::kExtents) {
    return extent_capacity(slots) * (bytes_per_slot() + kSlotIdBytes + kCellsPerSlot * kCellBytes);
  }
  return resident_bytes(4 * slots * words_) + resident_bytes(4 * slots * state_dim_);
}

void Rows::reserve(std::size_t slots) {
  if (slots <= slots_) return;
  weights_.reserve(slots * words_);
  state_.reserve(slots * state_dim_);
  slots_ = slots;
}

void Rows::shrink(std::size_t slots) noexcept {
  slots_ = std::min(slots_, slots);
  weights_.shrink(slots_ * words_);
  state_.shrink(slots_ * state_dim_);
}

void Rows::move(std::span<const Slot> from, std::span<const Slot> to) {
  check_slots(from), check_slots(to);
  for (std::size_t i = 0; i < from.size(); ++i) {
    std::memcpy(weights(to[i]), weights(from[i]), 4 * words_);  // They may be packed.
    std::copy_n(state(from[i]), state_dim_, state(to[i]));
  }
}

void Rows::check_slots(std::span<const Slot> slots) const {
  if (!all_within(slots, 0, slots_)) throw std::invalid_argument("a slot is out of range");
}

void Rows::unpack(Slot slot, float* __restrict out) const {
  const float* row = weights(slot);
  const Half* halves = reinterpret_cast<const Half*>(row);
  const Level* levels = reinterpret_cast<const Level*>(row);
  const std::size_t dim = dim_;
  if (format_ == RowFormat::kFloat16) {
    for (std::size_t j = 0; j < dim; ++j) out[j] = from_float16(halves[j]);
  } else if (format_ == RowFormat::kBfloat16) {
    for (std::size_t j = 0; j < dim; ++j) out[j] = from_bfloat16(halves[j]);
  } else if (format_ == RowFormat::kInt8) {
    const float scale = row[words_ - 1];
    for (std::size_t j = 0; j < dim; ++j) out[j] = levels[j] * scale;
  } else {
    copy_floats(out, row, dim);
  }
}

void Rows::pack(Slot slot, const float* __restrict row) {
  float* out = weights(slot);
  Half* halves = reinterpret_cast<Half*>(out);
  Level* levels = reinterpret_cast<Level*>(out);
  const std::size_t dim = dim_;
  if (format_ == RowFormat::kFloat16) {
    for (std::size_t j = 0; j < dim; ++j) halves[j] = to_float16(row[j]);
  } else if (format_ == RowFormat::kBfloat16) {
    for (std::size_t j = 0; j < dim; ++j) halves[j] = to_bfloat16(row[j]);
  } else if (format_ == RowFormat::kInt8) {
    const float scale = out[words_ - 1] = int8_scale(row, dim);
    for (std::size_t j = 0; j < dim; ++j) levels[j] = to_int8(row[j], scale);
  } else {
    copy_floats(out, row, dim);
  }
}

void Rows::copy_out(std::span<const Slot> slots, float* to_weights, float* to_state) const {
  check_slots(slots);
  for_rows(slots.size(), dim_, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kRowsAhead < end) prefetch_bytes(weights(slots[i + kRowsAhead]), 4 * words_);
      unpack(slots[i], to_weights + i * dim_);
      if (to_state) copy_floats(to_state + i * state_dim_, state(slots[i]), state_dim_);
    }
  });
}

void Rows::copy_in(std::span<const Slot> slots, const float* new_weights, const float* new_state) {
  check_slots(slots);
  for_rows(slots.size(), dim_, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      pack(slots[i], new_weights + i * dim_);
      if (new_state) {
        copy_floats(state(slots[i]), new_state + i * state_dim_, state_dim_);
      } else {
        std::fill_n(state(slots[i]), state_dim_, 0.0f);
      }
    }
  });
}

}  // namespace zch
