#include "host/engine.hpp"

#include <stdexcept>

namespace zch {
namespace {

alignas(64) const float kZeros[kMaxDim] = {};

// Runs ahead of the optimizer and fetches its rows. It goes on into the next table, as with many
// tables each may have fewer rows than it takes to hide a cache miss.
class Scout {
 public:
  Scout(const Share& share, const Slot* slots, OpenTable* const* tables, std::size_t table,
        std::size_t at)
      : starts_(share.layout.starts.data()),
        slots_(slots),
        tables_(tables),
        table_(table),
        at_(at),
        end_(share.ids.size()) {}

  void fetch_next(std::size_t dim) {
    if (at_ >= end_) return;
    while (at_ >= starts_[table_ + 1]) ++table_;
    if (const Slot slot = slots_[at_++]; slot != kNoSlot) {
      const Rows& rows = tables_[table_]->rows;
      prefetch_bytes(rows.weights(slot), 4 * dim);
      prefetch_bytes(rows.state(slot), 4 * rows.state_dim());
    }
  }

 private:
  const std::size_t* starts_;
  const Slot* slots_;
  OpenTable* const* tables_;
  std::size_t table_, at_, end_;
};

}  // namespace

const float* const* FoundRows::checked() const {
  if (index->stamp() != stamp) throw std::logic_error("the rows were used after a later step");
  return rows.data();
}

FoundRows HostEngine::read(Share& share, bool zero_missing) const {
  const std::vector<OpenTable*> tables = index_.find(share);
  const Layout& layout = share.layout;
  const Slot* slots = share.slots.data();
  FoundRows found{&index_, index_.stamp(), &layout, Buffer<const float*>(layout.rows()), {}, {}};
  const float** out = found.rows.data();

  if (index_.format() > RowFormat::kFloat32) {
    found.unpacked = Buffer<float>(layout.floats());
    layout.run(layout.rows(),
               [&](std::size_t t, std::size_t begin, std::size_t end, std::size_t dim) {
                 for (std::size_t i = begin; i < end; ++i) {
                   if (i + kRowsAhead < end && slots[i + kRowsAhead] != kNoSlot) {
                     prefetch_bytes(tables[t]->rows.weights(slots[i + kRowsAhead]), 2 * dim);
                   }
                   float* row = &found.unpacked[layout.offset(t, i)];
                   if (slots[i] != kNoSlot) tables[t]->rows.unpack(slots[i], row);
                   out[i] = slots[i] == kNoSlot ? kZeros : row;
                 }
               });
  } else {
    vectorized([&] {
      for (std::size_t t = 0; t < tables.size(); ++t) {
        const float* first = tables[t] ? tables[t]->rows.weights(0) : nullptr;
        const std::size_t dim = layout.dims[t], end = layout.starts[t + 1];
        for (std::size_t i = layout.starts[t]; i < end; ++i) {
          out[i] = slots[i] == kNoSlot ? kZeros : first + slots[i] * dim;
        }
      }
    });
  }
  if (zero_missing || all_within(share.slots, 0, INT32_MAX)) return found;

  Buffer<std::int32_t> missing(layout.rows());
  std::size_t misses = 0;
  for (std::size_t i = 0; i < layout.rows(); ++i)
    missing[misses] = i, misses += slots[i] == kNoSlot;
  missing.shorten(misses);
  found.initial = index_.initial_vectors(share, missing);
  const float* next = found.initial.data();
  for (std::size_t m = 0, t = 0; m < misses; ++m) {
    while (std::size_t(missing[m]) >= layout.starts[t + 1]) ++t;
    out[missing[m]] = std::exchange(next, next + layout.dims[t]);
  }
  return found;
}

void HostEngine::reserve(StepPlan& plan) {
  if (index_.format() != RowFormat::kTraining) throw std::logic_error("a replica takes no steps");
  index_.reserve(plan);
  if (plan.kind == StepKind::kRemove) return;
  for (const StepPlan::Part& part : plan.parts) part.table->rows.reserve(part.plan.slot_end);
}

void HostEngine::commit(StepPlan& plan, const StepValues& values,
                        std::optional<std::int64_t> watched,
                        const std::function<void()>& before_rows) {
  index_.commit(plan, values.counts, watched);
  before_rows();
  if (plan.kind == StepKind::kAssign) assign(plan, values);
  if (plan.kind != StepKind::kUpdate) return;
  const Layout& layout = plan.share->layout;
  if (values.sums) {
    const Terms sums = *values.sums;
    apply(plan, values, sums.starts[layout.rows()] - sums.starts[0],
          [sums](std::size_t i, std::size_t, float* room, std::size_t dim) {
            return sums.sum(i, room, dim);
          });
  } else {
    apply(plan, values, layout.rows(),
          [rows = values.rows](std::size_t, std::size_t offset, float*, std::size_t) {
            return rows + offset;
          });
  }
}

void HostEngine::assign(const StepPlan& plan, const StepValues& values) {
  const Layout& layout = plan.share->layout;
  const float* state = values.state;
  for (const StepPlan::Part& part : plan.parts) {
    const std::size_t t = part.segment, width = state ? values.state_dims[t] : 0;
    part.table->rows.copy_in(plan.slots.span(layout.starts[t], layout.starts[t + 1]),
                             values.rows + layout.float_starts[t], width > 0 ? state : nullptr);
    state += layout.rows(t) * width;
  }
}

template <class GradientOf>
void HostEngine::apply(const StepPlan& plan, const StepValues& values, std::size_t terms,
                       const GradientOf& gradient_of) {
  const Share& share = *plan.share;
  OpenTable* const* tables = plan.tables.data();
  const Slot* slots = plan.slots.data();
  const std::uint8_t* outcomes = plan.outcomes.data();
  share.layout.run(terms, [&, slots, outcomes, gradient_of](std::size_t t, std::size_t begin,
                                                            std::size_t end, std::size_t dim) {
    const TableSpec& spec = tables[t]->spec;
    const Rows& stored = tables[t]->rows;
    const RowUpdate update = spec.update(values.lr[t], values.momentum[t], plan.step);
    float *const all_weights = stored.weights(0), *const all_state = stored.state(0);
    const std::size_t state_dim = stored.state_dim();
    Scout scout(share, slots, tables, t, begin + kRowsAhead);
    alignas(64) float scratch[kMaxDim], room[kMaxDim];
    std::size_t offset = share.layout.offset(t, begin);
    for (std::size_t i = begin; i < end; ++i, offset += dim) {
      scout.fetch_next(dim);
      if (slots[i] == kNoSlot) continue;
      float *weights = all_weights + slots[i] * dim, *state = all_state + slots[i] * state_dim;
      if (outcomes[i] != kKept) {
        spec.initializer.fill(share.ids[i], weights, dim);
        std::fill_n(state, state_dim, 0.0f);
      }
      update(weights, state, gradient_of(i, offset, room, dim), scratch, dim);
    }
  });
}

}  // namespace zch
