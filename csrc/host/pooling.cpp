#include "host/pooling.hpp"

#include <atomic>
#include <stdexcept>

#include "common/dot.hpp"
#include "host/row_writer.hpp"

namespace zch {
namespace {

// A mean divides by this.
float length_of(const std::int32_t* starts, std::size_t bag) {
  return std::max(1, starts[bag + 1] - starts[bag]);
}

// Of equal values the first wins, as in torch.
void take_maximum(const Terms& terms, std::size_t bag, float* __restrict out,
                  std::int32_t* __restrict winners, std::size_t dim) {
  const std::int32_t first = terms.starts[bag], last = terms.starts[bag + 1];
  std::fill_n(winners, dim, first);
  if (first == last) return void(std::fill_n(out, dim, 0.0f));
  alignas(64) float widened[kMaxDim];
  copy_floats(out, terms.row(first, widened, dim), dim);
  for (std::int32_t p = first + 1; p < last; ++p) {
    const float* __restrict row = terms.row(p, widened, dim);
    for (std::size_t j = 0; j < dim; ++j) {
      winners[j] = row[j] > out[j] ? p : winners[j];
      out[j] = row[j] > out[j] ? row[j] : out[j];
    }
  }
}

// Writes a term for each of positions [first, last): the gradient where it won, and else zero.
void give_to_winners(const float* __restrict gradient, const std::int32_t* winners,
                     std::int32_t first, std::int32_t last, float* __restrict terms,
                     std::size_t dim) {
  for (std::int32_t p = first; p < last; ++p, terms += dim) {
    // As in torch, which adds the gradient to zeros, -0.0 becomes 0.0.
    for (std::size_t j = 0; j < dim; ++j) terms[j] = winners[j] == p ? 0.0f + gradient[j] : 0.0f;
  }
}

}  // namespace

void pool(const Batch& batch, const RowPointer* rows, const float* weights, float* const* out,
          std::int32_t* winners) {
  const Bags& bags = batch.bags;
  const Buffer<float> by_position(weights ? bags.positions() : 0);
  for (std::size_t p = 0; p < by_position.size(); ++p) by_position[p] = weights[bags.sources[p]];
  const Terms terms{rows, batch.inverse.data(), bags.starts.data(),
                    weights ? by_position.data() : nullptr, bags.positions()};
  bags.layout.run(bags.positions(), [=, &batch, &bags](std::size_t feature, std::size_t begin,
                                                       std::size_t end, std::size_t dim) {
    const Pooling pooling = bags.poolings[feature];
    const std::size_t stride = batch.output_stride(dim);
    float* room = out[bags.order[feature]] + (begin - bags.layout.starts[feature]) * stride;
    if (pooling == Pooling::kMax) {
      std::int32_t* won =
          winners + bags.max_starts[feature] + (begin - bags.layout.starts[feature]) * dim;
      for (std::size_t bag = begin; bag < end; ++bag, room += stride, won += dim) {
        take_maximum(terms, bag, room, won, dim);
      }
      return;
    }
    for (std::size_t bag = begin; bag < end; ++bag, room += stride) {
      // The CPU foresees no writes that are so far apart.
      if (stride != dim && bag + kRowsAhead < end)
        prefetch_bytes(room + kRowsAhead * stride, 4 * dim);
      const float* sum = terms.sum(bag, room, dim);
      if (sum != room) copy_floats(room, sum, dim);
      if (pooling != Pooling::kMean) continue;
      const float length = length_of(terms.starts, bag);
      for (std::size_t j = 0; j < dim; ++j) room[j] /= length;
    }
  });
}

bool has_bags_of_one(const Batch& batch) {
  const Bags& bags = batch.bags;
  if (bags.layout.rows() != bags.positions() || bags.max_starts.back() > 0) return false;
  return std::ranges::adjacent_find(bags.starts) == bags.starts.end();  // None is empty.
}

void place(const Batch& batch, std::size_t rank, std::size_t first_float,
           std::span<const float> rows, float* const* out) {
  const Layout& share = batch.shares.at(rank).layout;
  const std::size_t stop_float = first_float + rows.size();
  const std::size_t first = share.row_at(first_float), last = share.row_at(stop_float);
  if (share.offset(first) != first_float || share.offset(last) != stop_float) {
    throw std::invalid_argument("a piece must hold whole rows");
  }
  const Layout piece = share.slice(first, last), &outputs = batch.bags.layout;
  const std::int32_t* starts = &batch.starts[batch.first_of(rank) + first];
  const std::size_t stop = starts[piece.rows()];
  piece.run(stop - starts[0], [&, starts, stop](std::size_t t, std::size_t begin, std::size_t end,
                                                std::size_t dim) {
    const auto output_at = [&](std::size_t k) {
      const std::size_t bag = batch.positions[k], feature = segment_at(outputs.starts, bag);
      return out[batch.bags.order[feature]] +
             (bag - outputs.starts[feature]) * batch.output_stride(outputs.dims[feature]);
    };
    const bool bypass_cache = outputs.floats() >= kBypassFrom && dim % kLanes == 0;
    const RowWriter writer(bypass_cache);
    const float* row = &rows[piece.offset(t, begin)];
    for (std::size_t i = begin; i < end; ++i, row += dim) {
      for (std::size_t k = starts[i]; k < std::size_t(starts[i + 1]); ++k) {
        if (!bypass_cache && k + kRowsAhead < stop) {
          prefetch_bytes(output_at(k + kRowsAhead), 4 * dim);
        }
        writer.copy(output_at(k), row, dim);
      }
    }
  });
}

void weight_gradients(const Batch& batch, std::size_t segment, const float* rows,
                      const float* gradients, std::size_t first_id, std::span<float> out) {
  const Bags& bags = batch.bags;
  const std::size_t dim = bags.layout.dims[segment], count = bags.layout.rows(segment);
  const std::int32_t* starts = &bags.starts[bags.layout.starts[segment]];
  if (!all_within(bags.sources.span(starts[0], starts[count]), first_id, first_id + out.size())) {
    throw std::invalid_argument("a feature's IDs are out of range");
  }
  for_rows(count, dim, [&](std::size_t begin, std::size_t end) {
    for (std::size_t bag = begin; bag < end; ++bag) {
      for (std::int32_t p = starts[bag]; p < starts[bag + 1]; ++p) {
        const float* row = rows + batch.layout.offset(batch.inverse[p]);
        out[bags.sources[p] - first_id] = dot(row, gradients + bag * dim, dim);
      }
    }
  });
}

GradientSums::GradientSums(const Batch& batch, std::span<const BagGradients> gradients,
                           const float* weights, const std::int32_t* winners, bool copy)
    : batch_(batch), terms_(batch.bags.positions()), weights_(weights ? terms_.size() : 0) {
  const Bags& bags = batch.bags;
  const Layout& layout = bags.layout;
  // A position's term is its bag's gradient, but for a mean's and a maximum's, which are derived.
  for (std::size_t f = 0; f < layout.segments(); ++f) {
    const Pooling pooling = bags.poolings[f];
    std::size_t derived = copy || pooling == Pooling::kMean ? layout.rows(f) : 0;
    if (pooling == Pooling::kMax) {
      derived = bags.starts[layout.starts[f + 1]] - bags.starts[layout.starts[f]];
    }
    derived_layout_.add(derived, layout.dims[f]);
  }
  derived_ = Buffer<float>(derived_layout_.floats());
  derive_terms(gradients, winners);

  for (std::size_t f = 0; f < layout.segments(); ++f) {
    const BagGradients own{derived_.data() + derived_layout_.float_starts[f],
                           std::size_t(layout.dims[f])};
    sources_.push_back(derived_layout_.rows(f) ? own : gradients[bags.order[f]]);
    const auto [data, stride] = sources_.back();
    const auto starts = bags.starts.span(layout.starts[f], layout.starts[f + 1] + 1);
    const std::size_t positions = starts.back() - starts.front();
    const bool unpooled = bags.poolings[f] == Pooling::kNone && positions == layout.rows(f);
    if (unpooled || bags.poolings[f] == Pooling::kMax) {
      RowPointer* terms = terms_.data() + starts.front();
      for (std::size_t p = 0; p < positions; ++p) terms[p] = data + p * stride;
      continue;
    }
    for (std::size_t b = 0; b + 1 < starts.size(); ++b) {
      std::ranges::fill(terms_.span(starts[b], starts[b + 1]), RowPointer(data + b * stride));
    }
  }
  for (std::size_t k = 0; k < weights_.size(); ++k) {
    weights_[k] = weights[bags.sources[batch.positions[k]]];
  }
}

void GradientSums::derive_terms(std::span<const BagGradients> gradients,
                                const std::int32_t* winners) {
  const Bags& bags = batch_.bags;
  std::atomic<bool> moderate{true};
  const auto kernel = [&](std::size_t f, std::size_t begin, std::size_t end, std::size_t dim) {
    if (derived_layout_.rows(f) == 0) return;
    const Pooling pooling = bags.poolings[f];
    const std::size_t first_bag = bags.layout.starts[f];
    const std::int32_t* starts = &bags.starts[first_bag];
    const auto [data, stride] = gradients[bags.order[f]];
    float* out = &derived_[derived_layout_.float_starts[f]];
    TopExponent top;  // No term is larger than its bag's gradient.
    for (std::size_t bag = begin - first_bag; bag < end - first_bag; ++bag) {
      const float* __restrict gradient = data + bag * stride;
      if (first_bag + bag + kRowsAhead < end)
        prefetch_bytes(gradient + kRowsAhead * stride, 4 * dim);
      top.add(gradient, dim);
      if (pooling == Pooling::kMax) {
        give_to_winners(gradient, winners + bags.max_starts[f] + bag * dim, starts[bag],
                        starts[bag + 1], out + (starts[bag] - starts[0]) * dim, dim);
      } else if (pooling == Pooling::kMean) {
        const float length = length_of(starts, bag);
        for (std::size_t j = 0; j < dim; ++j) out[bag * dim + j] = gradient[j] / length;
      } else {
        copy_floats(out + bag * dim, gradient, dim);
      }
    }
    if (!top.is_below(TopExponent::kModerate)) moderate = false;
  };
  if (derived_.size() > 0) bags.layout.run(derived_layout_.rows(), kernel);
  derived_are_moderate_ = moderate;
}

Terms GradientSums::of_rank(std::size_t rank) const {
  return {terms_.data(),
          batch_.positions.data(),
          batch_.starts.data() + batch_.first_of(rank),
          weights_.size() ? weights_.data() : nullptr,
          terms_.size(),
          divisor_};
}

bool GradientSums::are_moderate() const {
  const Layout& layout = batch_.bags.layout;
  std::atomic<bool> moderate = derived_are_moderate_ && all_moderate(weights_);
  const auto scan = [&](std::size_t f, std::size_t begin, std::size_t end) {
    // A maximum's terms are always derived, also when no bag has one.
    if (derived_layout_.rows(f) || batch_.bags.poolings[f] == Pooling::kMax) return;
    const auto [data, stride] = sources_[f];
    const std::span rows(data + (begin - layout.starts[f]) * stride, (end - begin) * stride);
    if (stride != std::size_t(layout.dims[f]) || !all_moderate(rows)) moderate = false;
  };
  const std::size_t grain = 1 + layout.rows() * kFloatsPerTask / (layout.floats() + 1);
  parallel_for(layout.rows(), grain, [&](std::size_t first, std::size_t last) {
    for_segments(layout.starts, first, last, scan);
  });
  return moderate;
}

bool GradientSums::add_up(float* out) const { return sum_terms(batch_.layout, of_rank(0), out); }

}  // namespace zch
