// Rows in each format: what is stored is what a read gives, rounded once.
#include <numeric>

#include "common/rounding.hpp"
#include "engines.hpp"

namespace zch::test {
namespace {

std::vector<float> rounded(std::vector<float> rows, std::size_t dim, RowFormat format) {
  for (std::size_t first = 0; first < rows.size(); first += dim) {
    const float scale = int8_scale(&rows[first], dim);
    for (float& value : std::span(rows).subspan(first, dim)) {
      if (format == RowFormat::kFloat16) value = from_float16(to_float16(value));
      if (format == RowFormat::kBfloat16) value = from_bfloat16(to_bfloat16(value));
      if (format == RowFormat::kInt8) value = to_int8(value, scale) * scale;
    }
  }
  return rows;
}

void test_format(RowFormat format, std::size_t dim, std::size_t size) {
  const TableSpec spec = spec_of(1, dim, Rule::kAdam);
  const std::vector<float> weights = Random(dim).floats(size * dim);
  const std::vector<float> expected = rounded(weights, dim, format);
  std::vector<Id> ids(size + 1);  // The last has no row.
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<Record> records;
  for (std::size_t i = 0; i < size; ++i) records.push_back({ids[i], 1, 1, 1});
  std::vector<float> with_initial = expected, with_zeros = expected;
  with_initial.resize(ids.size() * dim), with_zeros.resize(ids.size() * dim);
  spec.initializer.fill(ids.back(), &with_initial[size * dim], dim);

  const std::string name = std::to_string(static_cast<int>(format));
  run_everywhere("rows, format " + name + ", dim " + std::to_string(dim), [&] {
    const auto engine = engine_of({spec}, 0, 1, format);
    OpenTable& table = engine->index().open(spec.number);
    std::vector<Slot> slots(size);
    table.index.load(records, false, slots.data());
    engine->index().recount(table);
    table.rows.reserve(size);
    table.rows.copy_in(slots, weights.data(), nullptr);
    table.rows.reserve(2 * size);
    std::vector<float> out(weights.size()), state(size * table.rows.state_dim(), 1.0f);
    table.rows.copy_out(slots, out.data(), state.data());
    CHECK(same_bits(out, expected) && state == std::vector<float>(state.size()));
    Share share = share_of(spec, ids);
    CHECK(same_bits(read(*engine, share, false), with_initial));
    CHECK(same_bits(read(*engine, share, true), with_zeros));
    return hash_of(out);
  });
}

void only_a_trainer_keeps_state() {
  const auto bytes = [](RowFormat format) { return Rows(5, 10, format).bytes_per_slot(); };
  CHECK(bytes(RowFormat::kTraining) == 60 && bytes(RowFormat::kFloat32) == 20);
  CHECK(bytes(RowFormat::kFloat16) == 12 && bytes(RowFormat::kBfloat16) == 12);
  CHECK(bytes(RowFormat::kInt8) == 12);
}

void refuses_bad_slots() {
  Rows rows(1, 0, RowFormat::kTraining);
  rows.reserve(4);
  float value = 0;
  for (Slot slot : {-2, kNoSlot, 4}) {
    CHECK(throws([&] { rows.copy_out({&slot, 1}, &value, nullptr); }));
    CHECK(throws([&] { rows.copy_in({&slot, 1}, &value, nullptr); }));
  }
}

}  // namespace

void test_rows() {
  for (int format = 0; format <= static_cast<int>(RowFormat::kInt8); ++format) {
    for (std::size_t dim : {1, 3, 16, 17, 64, 67, 2049}) {
      // One dim gets enough rows to be split between threads.
      test_format(static_cast<RowFormat>(format), dim, dim == 67 ? 3400 : 20);
    }
  }
  run("only a trainer keeps state", only_a_trainer_keeps_state);
  run("rows refuse bad slots", refuses_bad_slots);
}

}  // namespace zch::test
