// Steps and reads on a HostEngine, one call each.
#pragma once

#include "harness.hpp"
#include "host/engine.hpp"

namespace zch::test {

inline TableSpec spec_of(TableNumber number, std::int32_t dim, Rule rule, Policy policy = {}) {
  const Initializer initializer{static_cast<Distribution>(number % 3), number, 0.125, 0.5};
  return {number, dim, policy, initializer, rule, number % 2 ? 0.01 : 0.0, 1e-8, 0.999, 0.1, 0.2};
}

inline std::unique_ptr<HostEngine> engine_of(const std::vector<TableSpec>& specs,
                                             std::uint32_t rank = 0, std::uint32_t world_size = 1,
                                             RowFormat format = RowFormat::kTraining) {
  const std::uint32_t buckets = kBuckets / world_size;
  auto engine = std::make_unique<HostEngine>(rank * buckets, buckets, format);
  engine->index().declare(std::make_shared<Schema>(specs));
  return engine;
}

inline Share share_of(const TableSpec& spec, const std::vector<Id>& ids) {
  const std::int32_t size = ids.size();
  return Share({&spec.number, 1}, {&spec.dim, 1}, {&size, 1}, ids);
}

inline StepPlan take_step(HostEngine& engine, const Share& share, StepKind kind, std::int64_t step,
                          const StepValues& values = {}) {
  StepPlan plan = engine.index().plan(share, kind, step, step);
  engine.reserve(plan);
  engine.commit(plan, values, std::nullopt, [] {});
  return plan;
}

// These two are for a share of one table.
inline StepPlan update(HostEngine& engine, const Share& share, std::int64_t step) {
  const std::vector<float> gradients = Random(step).floats(share.layout.floats());
  const double lr = 0.25, momentum = 0.9;
  const std::vector<std::uint32_t> counts(share.ids.size(), 1);
  return take_step(engine, share, StepKind::kUpdate, step,
                   {counts.data(), gradients.data(), std::nullopt, &lr, &momentum});
}

inline StepPlan assign(HostEngine& engine, const Share& share, std::int64_t step,
                       const float* weights, const float* state) {
  const std::int32_t width = engine.index().spec_of(share.tables[0]).state_dim();
  return take_step(engine, share, StepKind::kAssign, step,
                   {nullptr, weights, std::nullopt, nullptr, nullptr, state, &width});
}

// As zch/engine/records.py does it, but with no allocation of its own.
inline void compact_all(HostEngine& engine) {
  for (const auto& table : engine.index().open_tables()) {
    table->index.live().for_moves(
        [&](Slot from, Slot to) { table->rows.move({&from, 1}, {&to, 1}); });
    table->index.compact();
    engine.index().recount(*table);
    table->rows.shrink(table->index.live().slot_end());
  }
}

inline std::vector<float> read(const HostEngine& engine, Share& share, bool zero_missing) {
  const FoundRows found = engine.read(share, zero_missing);
  std::vector<float> rows(share.layout.floats());
  gather_rows(share.layout, found.checked(), rows.data());
  return rows;
}

}  // namespace zch::test
