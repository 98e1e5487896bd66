// The Python tests compare the optimizers with torch.optim. These check bits and bounds.
#include <cfenv>
#include <numeric>

#include "harness.hpp"
#include "host/rows.hpp"

namespace zch::test {
namespace {

struct Batch {
  std::vector<Id> ids;
  std::vector<Slot> slots;
  std::vector<float> gradients;

  // With `floats` of work, counted as the kernels count it. The first ID has no slot.
  Batch(std::size_t dim, std::size_t floats) : slots(2 + floats / (dim + 16)) {
    Random random(dim);
    for (std::size_t i = 0; i < slots.size(); ++i) ids.push_back(random.next());
    std::iota(slots.begin(), slots.end(), 0);
    random.shuffle(slots);
    slots[0] = kNoSlot;
    gradients = random.floats(slots.size() * dim);
  }
};

Hyperparameters at_step(std::uint64_t step) {
  return {0.25, step == 1 ? 0.0 : 0.01, 1e-8, 0.9, 0.999, step};
}

std::uint64_t train(const Batch& batch, std::size_t dim, Rule rule, Distribution distribution) {
  const auto& [ids, slots, gradients] = batch;
  Rows rows(dim, rule, {distribution, 99, 0.125, 0.5});
  rows.reserve(ids.size());
  std::vector<float> initial(gradients.size()), after(initial);
  rows.read(ids, std::vector<Slot>(ids.size(), kNoSlot), false, initial.data());

  const std::vector<std::uint8_t> fresh(ids.size(), 1), kept(ids.size(), 0);
  rows.apply(ids, slots, fresh.data(), gradients.data(), at_step(1));
  rows.read(ids, slots, false, after.data());
  CHECK(std::equal(after.begin(), after.begin() + dim, initial.begin()));
  CHECK(after != initial);
  for (std::size_t i = dim; rule == Rule::kSgd && i < after.size(); ++i) {
    CHECK(after[i] == initial[i] - 0.25f * gradients[i]);
  }

  rows.reserve(2 * ids.size());
  rows.apply(ids, slots, kept.data(), gradients.data(), at_step(2));
  const auto held = std::span(slots).subspan(1);
  std::vector<float> weights(held.size() * dim), state(held.size() * rows.state_dim());
  rows.copy_out(held, weights.data(), state.data());
  return hash_of(weights, hash_of(state));
}

std::uint64_t fused_paths_equal_plain_ones(std::size_t dim) {
  const Batch batch(dim, 280000);
  const std::size_t size = batch.ids.size();
  Random random(dim);
  std::vector<std::int32_t> index, starts{0};
  for (std::size_t s = 0; s < size; ++s) {
    for (auto left = random.below(4); left > 0; --left) index.push_back(random.below(size));
    starts.push_back(index.size());
  }
  const std::vector<float> factors = random.floats(index.size());
  const std::vector<std::uint8_t> fresh(size, 1);
  std::vector<float> sums(size * dim), rows(sums), expected(sums), got(sums);
  for (const float* weights : {factors.data(), static_cast<const float*>(nullptr)}) {
    const Segments segments{{batch.gradients.data(), size, dim}, index, starts, weights};
    const Initializer initializer{Distribution::kUniform, 1, 0, 1};
    Rows plain(dim, Rule::kRowwiseAdagrad, initializer),
        fused(dim, Rule::kRowwiseAdagrad, initializer);
    plain.reserve(size), fused.reserve(size);
    sum_segments(segments, sums.data());
    plain.apply(batch.ids, batch.slots, fresh.data(), sums.data(), at_step(2));
    plain.read(batch.ids, batch.slots, false, rows.data());
    sum_segments({{rows.data(), size, dim}, index, starts, nullptr}, expected.data());
    fused.apply(batch.ids, batch.slots, fresh.data(), segments, at_step(2));
    fused.read_bags(batch.ids, batch.slots, index, starts, false, got.data());
    CHECK(hash_of(got) == hash_of(expected));
  }
  return hash_of(got);
}

void reused_rows_keep_nothing() {
  const Batch batch(17, 500);
  const auto held = std::span(batch.slots).subspan(1);
  const std::vector<std::uint8_t> fresh(batch.ids.size(), 1);
  std::vector<float> weights(held.size() * 17), state(2 * weights.size());
  const auto first_step = [&](bool dirty) {
    Rows rows(17, Rule::kAdam, {Distribution::kUniform, 1, 0, 1});
    rows.reserve(batch.ids.size());
    if (dirty) {
      const auto old_weights = Random(1).floats(weights.size());
      const auto old_state = Random(2).floats(state.size());
      rows.copy_in(held, old_weights.data(), old_state.data());
      rows.copy_out(held, weights.data(), state.data());
      CHECK(weights == old_weights && state == old_state);
    }
    rows.apply(batch.ids, batch.slots, fresh.data(), batch.gradients.data(), at_step(1));
    rows.copy_out(held, weights.data(), state.data());
    return hash_of(weights, hash_of(state));
  };
  CHECK(first_step(true) == first_step(false));
}

void ignores_and_restores_the_float_mode() {
  const Batch batch(19, 2000);
  const std::uint64_t usual = train(batch, 19, Rule::kAdagrad, Distribution::kNormal);
  std::fesetround(FE_UPWARD);
  const std::uint64_t upward = train(batch, 19, Rule::kAdagrad, Distribution::kNormal);
  const int mode = std::fegetround();
  std::fesetround(FE_TONEAREST);
  CHECK(upward == usual && mode == FE_UPWARD);
}

void refuses_bad_slots_and_dims() {
  const Initializer zeros{Distribution::kZeros, 0, 0, 0};
  for (std::size_t dim : {0, 16385}) CHECK(throws([&] { Rows(dim, Rule::kSgd, zeros); }));
  Rows rows(1, Rule::kSgd, zeros);
  rows.reserve(4);
  const Id id = 0;
  float out;
  for (Slot slot : {-2, 4}) CHECK(throws([&] { rows.read({&id, 1}, {&slot, 1}, false, &out); }));
  CHECK(throws([&] { rows.copy_out({&kNoSlot, 1}, &out, nullptr); }));
}

}  // namespace

void test_rows() {
  int variant = 0;
  for (std::size_t dim : {1, 3, 16, 17, 32, 64, 67, 128, 2049, 16384}) {
    // Two of the dims get enough rows to be split between threads.
    const Batch batch(dim, dim == 3 || dim == 67 ? 280000 : 5000);
    for (int rule = 0; rule <= static_cast<int>(Rule::kAdamW); ++rule) {
      const auto distribution = static_cast<Distribution>((variant + rule) % 3);
      run_everywhere("rows, dim " + std::to_string(dim) + ", rule " + std::to_string(rule),
                     [&] { return train(batch, dim, static_cast<Rule>(rule), distribution); });
    }
    ++variant;
  }
  for (std::size_t dim : {16, 67}) {
    run_everywhere("fused paths, dim " + std::to_string(dim),
                   [&] { return fused_paths_equal_plain_ones(dim); });
  }
  run("reused rows keep nothing", reused_rows_keep_nothing);
  run("rows ignore the caller's float mode", ignores_and_restores_the_float_mode);
  run("rows refuse bad slots and dims", refuses_bad_slots_and_dims);
}

}  // namespace zch::test
