#include "host/engine.hpp"

#include <stdexcept>

namespace zch {
namespace {

alignas(64) const float kZeros[kMaxDim] = {};

// `cached` has each ID's row if the engine has a SpillCache, and else is null.
Rows::Row row_of(const Rows& rows, float* const* cached, const Slot* slots, std::size_t i) {
  return cached ? rows.in_cache(cached[i]) : rows.at(slots[i]);
}

SpillCache::Part spilled_part(const OpenTable& table, std::span<const Slot> slots,
                              std::size_t first_line) {
  return {table.rows.spilled(), slots, first_line, table.rows.words()};
}

// Runs ahead of the optimizer and fetches its rows. It goes on into the next table, as with many
// tables each may have fewer rows than it takes to hide a cache miss.
class Scout {
 public:
  Scout(const StepPlan& plan, std::size_t table, std::size_t at)
      : starts_(plan.share->layout.starts.data()),
        slots_(plan.slots.data()),
        cached_(plan.cached_rows.data()),
        tables_(plan.tables.data()),
        table_(table),
        at_(at),
        end_(plan.share->ids.size()) {}

  void fetch_next(std::size_t dim) {
    if (at_ >= end_) return;
    while (at_ >= starts_[table_ + 1]) ++table_;
    if (slots_[at_] != kNoSlot) {
      const Rows& rows = tables_[table_]->rows;
      const Rows::Row row = row_of(rows, cached_, slots_, at_);
      prefetch_row({row.weights, rows.holds_bfloat16()}, dim);
      prefetch_bytes(row.state, 4 * rows.state_dim());
    }
    ++at_;
  }

 private:
  const std::size_t* starts_;
  const Slot* slots_;
  float* const* cached_;
  OpenTable* const* tables_;
  std::size_t table_, at_, end_;
};

void round_row(const float* __restrict row, Dither dither, Half* __restrict out, std::size_t dim) {
  for (std::uint32_t j = 0; j < dim; ++j) out[j] = dither.to_bfloat16(row[j], j);
}

}  // namespace

const RowPointer* FoundRows::checked() const {
  if (index->stamp() != stamp || (spilled.hold && spilled.hold->is_revoked)) {
    throw std::logic_error("the rows were used after a later step");
  }
  return rows.data();
}

FoundRows HostEngine::read(Share& share, bool zero_missing) const {
  const std::vector<OpenTable*> tables = index_.find(share);
  const Layout& layout = share.layout;
  const Slot* slots = share.slots.data();
  FoundRows found{&index_, index_.stamp(), &layout, Buffer<RowPointer>(layout.rows()), {}, {}, {}};
  RowPointer* out = found.rows.data();

  Buffer<float*> cached_rows;
  if (SpillCache* cache = index_.cache()) {
    std::vector<SpillCache::Part> parts;
    for (std::size_t t = 0; t < tables.size(); ++t) {
      const std::size_t first = layout.starts[t], end = layout.starts[t + 1];
      if (tables[t]) parts.push_back(spilled_part(*tables[t], share.slots.span(first, end), first));
    }
    cached_rows = Buffer<float*>(layout.rows());
    found.spilled = cache->find(parts, cached_rows.data());
  }
  float* const* cached = cached_rows.data();

  if (index_.format() == RowFormat::kFloat16 || index_.format() == RowFormat::kInt8) {
    found.unpacked = Buffer<float>(layout.floats());
    layout.run(layout.rows(),
               [&](std::size_t t, std::size_t begin, std::size_t end, std::size_t dim) {
                 const auto packed = [&](std::size_t i) {
                   return row_of(tables[t]->rows, cached, slots, i).weights;
                 };
                 for (std::size_t i = begin; i < end; ++i) {
                   if (i + kRowsAhead < end && slots[i + kRowsAhead] != kNoSlot) {
                     prefetch_bytes(packed(i + kRowsAhead), 2 * dim);
                   }
                   float* row = &found.unpacked[layout.offset(t, i)];
                   if (slots[i] != kNoSlot) tables[t]->rows.unpack(packed(i), row);
                   out[i] = slots[i] == kNoSlot ? kZeros : row;
                 }
               });
  } else {
    vectorized([&] {
      for (std::size_t t = 0; t < tables.size(); ++t) {
        const Rows* rows = tables[t] ? &tables[t]->rows : nullptr;
        const float* first = rows ? rows->at(0).weights : nullptr;
        const std::size_t words = rows ? rows->words() : 0, end = layout.starts[t + 1];
        const bool is_bfloat16 = rows && rows->holds_bfloat16();
        for (std::size_t i = layout.starts[t]; i < end; ++i) {
          out[i] = slots[i] == kNoSlot
                       ? RowPointer(kZeros)
                       : RowPointer(cached ? cached[i] : first + slots[i] * words, is_bfloat16);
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
  if (index_.cache()) bring_in(plan);
}

// A new ID's slot is not known yet, but its row is made anew, so room for it is enough.
void HostEngine::bring_in(StepPlan& plan) {
  std::vector<SpillCache::Part> known;
  std::size_t new_bytes = 0;
  for (const StepPlan::Part& part : plan.parts) {
    known.push_back(
        spilled_part(*part.table, part.plan.slots, plan.share->layout.starts[part.segment]));
    new_bytes += part.plan.newcomers.size() * SpillCache::entry_bytes(*known.back().table);
  }
  plan.cached_rows = Buffer<float*>(plan.share->ids.size());
  const bool was_looked_up = plan.share->stamp == index_.stamp();
  plan.hold = index_.cache()->prepare(known, new_bytes, plan.growth.index + plan.growth.rows,
                                      !was_looked_up, plan.cached_rows.data());
}

void HostEngine::commit(StepPlan& plan, const StepValues& values,
                        std::optional<std::int64_t> watched,
                        const std::function<void()>& before_rows) {
  const bool writes_to_cache = index_.cache() && plan.kind != StepKind::kRemove;
  if (writes_to_cache && (!plan.hold || plan.hold->is_revoked)) {
    throw std::logic_error("another step has been prepared since this one");
  }
  index_.commit(plan, values.counts, watched);
  before_rows();
  const Layout& layout = plan.share->layout;
  for (std::size_t p = 0; writes_to_cache && p < plan.parts.size(); ++p) {
    const std::size_t t = plan.parts[p].segment, first = layout.starts[t];
    if (plan.parts[p].plan.newcomers.empty()) continue;
    const auto slots = plan.slots.span(first, layout.starts[t + 1]);
    index_.cache()->place(spilled_part(*plan.tables[t], slots, first), plan.outcomes.data(),
                          plan.cached_rows.data());
  }
  if (plan.kind == StepKind::kAssign) assign(plan, values);
  if (plan.kind != StepKind::kUpdate) return;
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
    const std::size_t first = layout.starts[t], end = layout.starts[t + 1];
    const float *weights = values.rows + layout.float_starts[t], *own = width > 0 ? state : nullptr;
    if (index_.cache()) {
      part.table->rows.copy_to(plan.cached_rows.span(first, end), weights, own);
    } else {
      part.table->rows.copy_in(plan.slots.span(first, end), weights, own);
    }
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
  float* const* cached = plan.cached_rows.data();
  share.layout.run(terms, [&, slots, outcomes, cached, gradient_of](
                              std::size_t t, std::size_t begin, std::size_t end, std::size_t dim) {
    const TableSpec& spec = tables[t]->spec;
    const Rows& rows = tables[t]->rows;
    const RowUpdate update = spec.update(values.lr[t], values.momentum[t], plan.step);
    const bool is_bfloat16 = spec.is_bfloat16();
    const std::uint64_t key = Dither::step_key(spec.initializer.key, plan.step);
    Scout scout(plan, t, begin + kRowsAhead);
    alignas(64) float scratch[kMaxDim], room[kMaxDim], widened[kMaxDim];
    std::size_t offset = share.layout.offset(t, begin);
    for (std::size_t i = begin; i < end; ++i, offset += dim) {
      scout.fetch_next(dim);
      if (slots[i] == kNoSlot) continue;
      const auto [stored, state] = row_of(rows, cached, slots, i);
      float* weights = is_bfloat16 ? widened : stored;
      if (outcomes[i] != kKept) {
        spec.initializer.fill(share.ids[i], weights, dim);
        std::fill_n(state, rows.state_dim(), 0.0f);
      } else if (is_bfloat16) {
        RowPointer(stored, true).as_floats(widened, dim);
      }
      update(weights, state, gradient_of(i, offset, room, dim), scratch, dim);
      if (is_bfloat16) {
        round_row(widened, {key, share.ids[i]}, reinterpret_cast<Half*>(stored), dim);
      }
    }
  });
}

}  // namespace zch
