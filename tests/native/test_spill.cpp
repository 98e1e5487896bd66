// An engine whose rows spill, beside one in memory.
#include <cstdio>
#include <numeric>

#include "engines.hpp"

namespace zch::test {
namespace {

std::unique_ptr<HostEngine> spilling(const std::vector<TableSpec>& specs, std::size_t limit) {
  std::FILE* file = std::tmpfile();
  const auto cache = std::make_shared<SpillCache>(fileno(file), "a test", limit);
  std::fclose(file);
  auto engine = std::make_unique<HostEngine>(0, kBuckets, RowFormat::kTraining, cache);
  engine->index().declare(std::make_shared<Schema>(specs));
  return engine;
}

std::vector<Id> some_ids(Random& random, std::size_t count) {
  std::vector<Id> ids(count);
  for (Id& id : ids) id = random.below(1 + random.below(3000));
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

// It takes the ring round several times, with the largest rows that there are among the others.
void gives_the_same_rows() {
  std::vector specs{spec_of(1, 3, Rule::kRowwiseAdagrad), spec_of(2, 130, Rule::kAdam),
                    spec_of(4, 33, Rule::kAdagrad), spec_of(5, kMaxDim, Rule::kAdam)};
  specs[2].initializer.is_bfloat16 = true;
  const auto ours = spilling(specs, 1'500'000), plain = engine_of(specs);
  Random random(1);
  for (std::int64_t step = 1; step <= 160; ++step) {
    const TableSpec& spec = specs[step % 20 == 0 ? 3 : random.below(3)];
    Share share = share_of(spec, some_ids(random, spec.dim == kMaxDim ? 2 : 200));
    const std::vector<float> rows = read(*plain, share, false);
    CHECK(step % 3 == 0 || same_bits(read(*ours, share, false), rows));
    for (HostEngine* engine : {ours.get(), plain.get()}) {
      if (step % 11 == 0) {
        take_step(*engine, share, StepKind::kRemove, step);
      } else if (step % 7 == 0) {
        assign(*engine, share, step, Random(step).floats(rows.size()).data(), nullptr);
      } else {
        update(*engine, share, step);
      }
      if (step % 50 == 0) compact_all(*engine);
    }
  }
  for (const auto& table : ours->index().open_tables()) {
    CHECK(ours->index().cache()->figures(*table->rows.spilled()).spilled_bytes > 0);
  }
}

void rows_stay_while_they_are_held() {
  const TableSpec spec = spec_of(1, 256, Rule::kSgd);
  const auto engine = spilling({spec}, 400'000);
  std::vector<Id> ids(100);
  const auto share_from = [&](Id first) {
    std::iota(ids.begin(), ids.end(), first);
    return share_of(spec, ids);
  };
  for (std::int64_t step = 1; step <= 20; ++step) update(*engine, share_from(100 * step), step);
  Share hot = share_from(2000);
  const std::vector<float> expected = read(*engine, hot, false);
  const FoundRows held = engine->read(hot, false);
  for (Id first = 100; first < 2000; first += 100) {
    Share cold = share_from(first);
    read(*engine, cold, false);
  }
  std::vector<float> rows(expected.size());
  gather_rows(hot.layout, held.checked(), rows.data());
  CHECK(held.spilled.hold && same_bits(rows, expected));

  const Share next = share_from(100);
  StepPlan plan = engine->index().plan(next, StepKind::kUpdate, 21, 21);
  engine->reserve(plan);
  CHECK(throws<std::logic_error>([&] { held.checked(); }));
}

}  // namespace

void test_spill() {
  run("spilled rows", gives_the_same_rows);
  run("held rows", rows_stay_while_they_are_held);
}

}  // namespace zch::test
