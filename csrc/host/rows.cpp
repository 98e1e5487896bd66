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
using Level [[gnu::may_alias]] = std::int8_t;

RowFormat stored_format(RowFormat format, bool is_bfloat16) {
  return is_bfloat16 && format <= RowFormat::kFloat32 ? RowFormat::kBfloat16 : format;
}

std::size_t words_for(std::size_t dim, RowFormat format) {
  if (format == RowFormat::kInt8) return (dim + 3) / 4 + 1;
  return words_of_row(dim, format > RowFormat::kFloat32);
}

}  // namespace

Rows::Rows(std::size_t dim, std::size_t state_dim, RowFormat format, RowHome home, bool is_bfloat16,
           std::shared_ptr<SpillCache> cache)
    : dim_(dim),
      words_(words_for(dim, stored_format(format, is_bfloat16))),
      state_dim_(format == RowFormat::kTraining ? state_dim : 0),
      format_(stored_format(format, is_bfloat16)),
      home_(home),
      is_bfloat16_(is_bfloat16),
      cache_(std::move(cache)),
      spilled_(cache_ ? cache_->add(words_ + state_dim_) : nullptr) {}

Rows::~Rows() {
  if (cache_) cache_->remove(spilled_);
}

std::size_t Rows::bytes_for(std::size_t slots) const {
  switch (home_) {
    case RowHome::kPages:
      return round_up(slots, kPageRows) * bytes_per_slot();
    case RowHome::kExtents:
      return extent_capacity(slots) * (bytes_per_slot() + kMapBytesPerSlot);
    case RowHome::kPinned:
      return extent_capacity(slots) * kMapBytesPerSlot;
    case RowHome::kSpilled:
      return resident_bytes(slots * SpillCache::kBytesPerSlot);
    default:
      return resident_bytes(4 * slots * words_) + resident_bytes(4 * slots * state_dim_);
  }
}

std::size_t Rows::spilled_bytes_for(std::size_t slots) const {
  if (home_ == RowHome::kPinned) return extent_capacity(slots) * bytes_per_slot();
  return home_ == RowHome::kSpilled ? slots * bytes_per_slot() : 0;
}

void Rows::reserve(std::size_t slots) {
  if (slots <= slots_) return;
  if (cache_) {
    cache_->reserve(*spilled_, slots);
  } else {
    weights_.reserve(slots * words_);
    state_.reserve(slots * state_dim_);
  }
  slots_ = slots;
}

void Rows::shrink(std::size_t slots) noexcept {
  slots_ = std::min(slots_, slots);
  if (cache_) return cache_->shrink(*spilled_, slots_);
  weights_.shrink(slots_ * words_);
  state_.shrink(slots_ * state_dim_);
}

void Rows::move(std::span<const Slot> from, std::span<const Slot> to) {
  check_slots(from), check_slots(to);
  if (cache_) {
    const Buffer<float> rows(from.size() * (words_ + state_dim_));
    cache_->read(*spilled_, from, rows.data());
    return cache_->write(*spilled_, to, rows.data());
  }
  for (std::size_t i = 0; i < from.size(); ++i) {
    std::memcpy(at(to[i]).weights, at(from[i]).weights, 4 * words_);  // They may be packed.
    std::copy_n(at(from[i]).state, state_dim_, at(to[i]).state);
  }
}

void Rows::check_slots(std::span<const Slot> slots) const {
  if (!all_within(slots, 0, slots_)) throw std::invalid_argument("a slot is out of range");
}

void Rows::unpack(const float* row, float* __restrict out) const {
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
  if (is_bfloat16_ && !holds_bfloat16()) std::transform(out, out + dim, out, nearest_bfloat16);
}

void Rows::pack(const float* __restrict row, float* out) const {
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
  const std::size_t width = words_ + state_dim_;
  const Buffer<float> read = cache_ ? Buffer<float>(slots.size() * width) : Buffer<float>();
  if (cache_) cache_->read(*spilled_, slots, read.data());
  const auto row_at = [&](std::size_t i) {
    return cache_ ? in_cache(&read[i * width]) : at(slots[i]);
  };
  for_rows(slots.size(), dim_, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      if (i + kRowsAhead < end) prefetch_bytes(row_at(i + kRowsAhead).weights, 4 * words_);
      const Row row = row_at(i);
      unpack(row.weights, to_weights + i * dim_);
      if (to_state) copy_floats(to_state + i * state_dim_, row.state, state_dim_);
    }
  });
}

template <class RowAt>
void Rows::fill(std::size_t count, const RowAt& row_at, const float* weights, const float* state) {
  for_rows(count, dim_, [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      const Row row = row_at(i);
      pack(weights + i * dim_, row.weights);
      if (state) {
        copy_floats(row.state, state + i * state_dim_, state_dim_);
      } else {
        std::fill_n(row.state, state_dim_, 0.0f);
      }
    }
  });
}

void Rows::copy_in(std::span<const Slot> slots, const float* weights, const float* state) {
  check_slots(slots);
  if (!cache_)
    return fill(slots.size(), [&](std::size_t i) { return at(slots[i]); }, weights, state);
  const std::size_t width = words_ + state_dim_;
  const Buffer<float> rows(slots.size() * width);
  fill(slots.size(), [&](std::size_t i) { return in_cache(&rows[i * width]); }, weights, state);
  cache_->write(*spilled_, slots, rows.data());
}

void Rows::copy_to(std::span<float* const> rows, const float* weights, const float* state) {
  fill(rows.size(), [&](std::size_t i) { return in_cache(rows[i]); }, weights, state);
}

}  // namespace zch
