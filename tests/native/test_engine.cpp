// HostEngine's steps against a map of rows. The Python tests compare the optimizers with
// torch.optim; these check that each row gets its own table's, and the bits.
#include <cfenv>
#include <map>

#include "calls.hpp"
#include "engines.hpp"
#include "host/pooling.hpp"

namespace zch::test {
namespace {

using Floats = std::vector<float>;

// Updates one row at a time. Of a policy it knows only `min_count`.
class Model {
 public:
  explicit Model(const std::vector<TableSpec>& specs) : specs_(specs) {}

  void update(const Share& share, const StepValues& values, std::uint64_t step) {
    for (std::size_t t = 0; t < specs_.size(); ++t) {
      const TableSpec& spec = specs_[t];
      const RowUpdate apply(spec.rule, {values.lr[t], spec.weight_decay, spec.eps,
                                        values.momentum[t], spec.beta2, step, spec.l1, spec.l2});
      Floats scratch(spec.dim);
      for (std::size_t i = share.layout.starts[t]; i < share.layout.starts[t + 1]; ++i) {
        Row& row = row_of(t, share.ids[i]);
        if ((row.count += values.counts[i]) < spec.policy.min_count) continue;
        const float* gradient = values.rows + share.layout.offset(t, i);
        const float descended = row.weights[0] - float(values.lr[t]) * gradient[0];
        apply(row.weights.data(), row.state.data(), gradient, scratch.data(), spec.dim);
        if (spec.rule == Rule::kSgd && spec.weight_decay == 0) CHECK(row.weights[0] == descended);
      }
    }
  }

  Floats read(const Share& share, bool zero_missing) {
    Floats rows;
    for (std::size_t t = 0; t < specs_.size(); ++t) {
      for (const Id id : share.ids_of(t)) {
        const Row& row = row_of(t, id);
        const bool zeros = zero_missing && row.count < specs_[t].policy.min_count;
        for (const float weight : row.weights) rows.push_back(zeros ? 0.0f : weight);
      }
    }
    return rows;
  }

 private:
  struct Row {
    Floats weights, state;
    std::uint32_t count = 0;
  };

  Row& row_of(std::size_t t, Id id) {
    Row& row = rows_[{t, id}];
    if (row.weights.empty()) {
      row.weights.resize(specs_[t].dim), row.state.resize(specs_[t].state_dim());
      specs_[t].initializer.fill(id, row.weights.data(), specs_[t].dim);
    }
    return row;
  }

  std::vector<TableSpec> specs_;
  std::map<std::pair<std::size_t, Id>, Row> rows_;
};

// A table for each dim and optimizer. Three steps, so that the state of one shows in the next.
class Training {
 public:
  Training(const std::vector<std::int32_t>& dims, std::size_t bags, std::size_t world_size)
      : world_size_(world_size) {
    Call tables;
    for (const std::int32_t dim : dims) {
      for (int rule = 0; rule < static_cast<int>(Rule::kCustom); ++rule) {
        const std::size_t t = tables.add_table(dim);
        const Policy policy{{}, Eviction::kNone, {}, t % 5 == 4 ? 3u : 1u};
        specs_.push_back(spec_of(tables.tables[t], dim, static_cast<Rule>(rule), policy));
        lr_.push_back(0.25 / (1 + t)), momentum_.push_back(0.9 - 0.001 * t);
      }
    }
    Random random(bags);
    Model model(specs_);
    for (std::size_t number = 1; number <= 3; ++number) {
      Step& step = steps_.emplace_back(Step{tables, {}, {}});
      for (std::size_t t = 0; t < specs_.size(); ++t) {
        const std::size_t own = (t + number) % 7 == 0 ? 0 : bags;
        step.call.add_random(random, t, static_cast<Pooling>((t + number) % 3), own, 2 * bags);
        step.gradients.push_back(random.floats(own * specs_[t].dim));
      }
      const Batch batch = step.call.batch(world_size);
      for (std::size_t rank = 0; rank < world_size; ++rank) {
        const Share& share = batch.shares[rank];
        step.expected.push_back(model.read(share, rank % 2));
        const GradientSums sums = sums_of(step, batch);
        Floats added;
        model.update(share, values_of(sums, rank, &added), number);
        step.expected.push_back(model.read(share, rank % 2 == 0));
      }
    }
  }

  std::uint64_t run(bool deferred) const {
    std::vector<std::unique_ptr<HostEngine>> engines;
    while (engines.size() < world_size_) {
      engines.push_back(engine_of(specs_, engines.size(), world_size_));
    }
    std::uint64_t hash = 0;
    for (std::size_t number = 1; const Step& step : steps_) {
      Batch batch = step.call.batch(world_size_);
      const GradientSums sums = sums_of(step, batch);
      for (std::size_t rank = 0; rank < world_size_; ++rank) {
        Share& share = batch.shares[rank];
        // Without a lookup, the step must find the slots itself.
        if (number != 2)
          CHECK(same_bits(read(*engines[rank], share, rank % 2), step.expected[2 * rank]));
        Floats added;
        const StepValues values = values_of(sums, rank, deferred ? nullptr : &added);
        take_step(*engines[rank], share, StepKind::kUpdate, number, values);
        const Floats after = read(*engines[rank], share, rank % 2 == 0);
        CHECK(same_bits(after, step.expected[2 * rank + 1]));
        hash = hash_of(after, hash);
      }
      ++number;
    }
    return hash;
  }

 private:
  struct Step {
    Call call;
    std::vector<Floats> gradients;  // Per table.
    std::vector<Floats> expected;   // Per rank, its rows before the step and after it.
  };

  GradientSums sums_of(const Step& step, const Batch& batch) const {
    std::vector<BagGradients> gradients;
    for (std::size_t t = 0; t < specs_.size(); ++t) {
      gradients.push_back({step.gradients[t].data(), std::size_t(specs_[t].dim)});
    }
    return GradientSums(batch, gradients, nullptr, nullptr, false);
  }

  // The sums are added up into `added`, or deferred if that is null.
  StepValues values_of(const GradientSums& sums, std::size_t rank, Floats* added) const {
    const Batch& batch = sums.batch();
    const std::uint32_t* counts = batch.counts.data() + batch.first_of(rank);
    if (!added) return {counts, nullptr, sums.of_rank(rank), lr_.data(), momentum_.data(), {}};
    added->resize(batch.shares[rank].layout.floats());
    sum_terms(batch.shares[rank].layout, sums.of_rank(rank), added->data());
    return {counts, added->data(), std::nullopt, lr_.data(), momentum_.data(), {}};
  }

  std::size_t world_size_;
  std::vector<TableSpec> specs_;
  std::vector<double> lr_, momentum_;
  std::vector<Step> steps_;
};

void test_training(const std::string& name, const Training& training) {
  run_everywhere("engine, " + name + ", added-up sums", [&] { return training.run(false); });
  run_everywhere("engine, " + name + ", deferred sums", [&] { return training.run(true); });
}

void ignores_and_restores_the_float_mode() {
  const Training training({19}, 20, 1);
  std::fesetround(FE_UPWARD);
  const bool differs = throws<Failure>([&] { training.run(false), training.run(true); });
  const int mode = std::fegetround();
  std::fesetround(FE_TONEAREST);
  CHECK(!differs && mode == FE_UPWARD);
}

void reused_rows_keep_nothing() {
  const TableSpec spec = spec_of(1, 17, Rule::kAdam);
  Share old = share_of(spec, {1, 2, 3}), fresh = share_of(spec, {4, 5, 6});
  const Floats weights = Random(1).floats(3 * 17), state = Random(2).floats(6 * 17);
  const auto dirty = engine_of({spec}), clean = engine_of({spec});
  const StepPlan assigned = assign(*dirty, old, 1, weights.data(), state.data());
  Floats held(weights.size()), held_state(state.size());
  dirty->index().open(1).rows.copy_out(assigned.slots, held.data(), held_state.data());
  CHECK(held == weights && held_state == state && read(*dirty, old, false) == weights);

  take_step(*dirty, old, StepKind::kRemove, 2);
  CHECK(read(*dirty, old, true) == Floats(weights.size()));
  CHECK(std::ranges::is_permutation(update(*dirty, fresh, 3).slots, assigned.slots));
  update(*clean, fresh, 3);
  CHECK(same_bits(read(*dirty, fresh, false), read(*clean, fresh, false)));
}

void old_rows_last_until_they_are_handed_over() {
  const TableSpec spec = spec_of(1, 1, Rule::kSgd);
  const auto engine = engine_of({spec});
  Share share = share_of(spec, {7});
  const float before = 1, after = 2;
  assign(*engine, share, 1, &before, nullptr);
  const FoundRows found = engine->read(share, false);
  StepPlan plan = engine->index().plan(share, StepKind::kAssign, 2, 2);
  engine->reserve(plan);
  Floats seen;
  engine->commit(plan, {nullptr, &after, std::nullopt}, 1,
                 [&] { seen = read(*engine, share, false); });
  CHECK(seen == Floats{before} && read(*engine, share, false) == Floats{after});
  CHECK(throws<std::logic_error>([&] { found.checked(); }));
}

}  // namespace

void test_engine() {
  test_training("mixed tables", Training({1, 3, 16, 17, 32, 64, 67, 128}, 12, 1));
  test_training("three shards", Training({16, 3, 17}, 30, 3));
  test_training("wide rows", Training({2049, kMaxDim}, 2, 1));
  test_training("on threads", Training({3, 67}, 1100, 1));
  run("engine ignores the caller's float mode", ignores_and_restores_the_float_mode);
  run("reused rows keep nothing", reused_rows_keep_nothing);
  run("old rows last until they are handed over", old_rows_last_until_they_are_handed_over);
}

}  // namespace zch::test
