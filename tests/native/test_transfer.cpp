// Rows in pieces, and the trainers' merge, against plain loops.
#include <cmath>
#include <map>

#include "calls.hpp"
#include "common/rounding.hpp"
#include "host/merge.hpp"
#include "host/pooling.hpp"
#include "host/transfer.hpp"

namespace zch::test {
namespace {

using Row = std::vector<float>;

// Large enough to bypass the cache, with a table that has no IDs.
Call unpooled_call(Random& random, std::size_t most) {
  Call call;
  for (const std::int32_t dim : {3, 16, 5, 64}) {
    const std::size_t table = call.add_table(dim);
    call.add_random(random, table, Pooling::kNone, dim == 5 ? 0 : most, 40 * most);
  }
  return call;
}

// Through pieces of random sizes, which arrive at an odd address.
Row carried(RowReader reader, bool halves, Random& random) {
  RowCollector collector(reader.floats_left(), halves);
  while (reader.floats_left()) {
    const std::size_t bytes =
        reader.fitting(random.below(1 << random.below(20))) * (halves ? 2 : 4);
    const Buffer<std::byte> piece(bytes + 1);
    reader.read(piece.span(0, bytes), halves, random.below(2));
    std::memmove(&piece[1], &piece[0], bytes);
    collector.add(piece.span(1, bytes + 1));
  }
  CHECK(collector.floats_left() == 0 && collector.are_finite());
  return {collector.rows().begin(), collector.rows().end()};
}

std::uint64_t check_pieces() {
  Random random(1);
  const Call call = unpooled_call(random, 16000);
  const Batch batch = call.batch(1);
  const Layout& layout = batch.layout;
  std::vector<Row> given;
  std::vector<BagGradients> gradients;
  for (std::size_t f = 0; f < call.features.size(); ++f) {
    given.push_back(random.floats(call.bags_in(f) * call.dims[f]));
    gradients.push_back({given.back().data(), std::size_t(call.dims[f])});
  }
  const GradientSums sums(batch, gradients, nullptr, nullptr, false);
  Row flat(layout.floats());
  sums.add_up(flat.data());
  std::vector<RowPointer> pointers;
  for (std::size_t row = 0; row < layout.rows(); ++row)
    pointers.push_back(&flat[layout.offset(row)]);
  Row rounded = flat;
  for (float& value : rounded) value = from_bfloat16(to_bfloat16(value));

  const RowReader::Source sources[] = {flat.data(), pointers.data(), sums.of_rank(0)};
  for (const RowReader::Source& source : sources) {
    CHECK(same_bits(carried({layout, source}, false, random), flat));
    CHECK(same_bits(carried({layout, source}, true, random), rounded));
  }
  return hash_of(rounded);
}

void check_refusals() {
  Layout layout;
  layout.add(2, 3);
  Row rows(6), room(7);
  RowReader reader(layout, rows.data());
  for (const std::size_t floats : {2, 4, 7}) {
    CHECK(
        throws([&] { reader.read(std::as_writable_bytes(std::span(room).first(floats)), 0, 0); }));
  }
  for (std::size_t at = 0; at < 200; ++at) {
    Row values(200);
    values[at] = at % 2 ? NAN : -INFINITY;
    RowCollector collector(201, false);
    collector.add(std::as_bytes(std::span(values)));
    CHECK(throws([&] { collector.add(std::as_bytes(std::span(room).first(2))); }));
    CHECK(throws([&] { collector.add(std::as_bytes(std::span(room)).first(3)); }));
    collector.add(std::as_bytes(std::span(room).first(1)));
    CHECK(!collector.are_finite());
  }
}

std::uint64_t check_placing() {
  Random random(2);
  Call call = unpooled_call(random, 16000);
  call.add_unpooled(1, {7, 7, 8});
  const Batch batch = call.batch(3);
  CHECK(has_bags_of_one(batch));
  const Row flat = random.floats(batch.layout.floats());
  std::vector<RowPointer> pointers;
  for (std::size_t row = 0; row < batch.ids.size(); ++row) {
    pointers.push_back(&flat[batch.layout.offset(row)]);
  }
  std::vector<Buffer<float>> buffers;
  std::vector<float*> pooled, placed;
  for (std::size_t f = 0; f < call.features.size(); ++f) {
    const std::size_t floats = call.bags_in(f) * call.dims[call.features[f].table];
    pooled.push_back(buffers.emplace_back(floats).data());
    placed.push_back(buffers.emplace_back(floats).data());
  }
  pool(batch, pointers.data(), nullptr, pooled.data(), nullptr);
  for (std::size_t rank = 0; rank < 3; ++rank) {
    const Layout& share = batch.shares[rank].layout;
    const float* own = pointers[batch.first_of(rank)].floats();
    CHECK(throws([&] { place(batch, rank, 1, {own, 2}, placed.data()); }));
    CHECK(throws([&] { place(batch, rank, share.floats(), {own, 3}, placed.data()); }));
    for (std::size_t row = 0, stop; row < share.rows(); row = stop) {
      stop = std::min(share.rows(), row + 1 + random.below(5000));
      place(batch, rank, share.offset(row), {own + share.offset(row), own + share.offset(stop)},
            placed.data());
    }
  }
  for (std::size_t b = 0; b < buffers.size(); b += 2) {
    CHECK(same_bits({buffers[b].begin(), buffers[b].end()},
                    {buffers[b + 1].begin(), buffers[b + 1].end()}));
  }
  call.add_random(random, 0, Pooling::kSum, 50, 9);
  CHECK(!has_bags_of_one(call.batch(1)));
  return hash_of(flat);
}

std::uint64_t check_merge() {
  Random random(3);
  UpdateMerger merger;
  std::vector<Row> kept;
  std::map<std::pair<TableNumber, Id>, Row> sums;
  const double rates[4] = {};
  for (const std::size_t most : {40, 3000, 0, 3000, 3000}) {
    const Batch batch = unpooled_call(random, most).batch(1);
    const Share& share = batch.shares[0];
    const float* row = kept.emplace_back(random.floats(share.layout.floats())).data();
    merger.add(share, row, batch.counts.data(), rates, rates);
    for (std::size_t t = 0; t < share.tables.size(); ++t) {
      for (const Id id : share.ids_of(t)) {
        const std::size_t dim = share.layout.dims[t];
        const auto [found, is_new] = sums.try_emplace({share.tables[t], id}, row, row + dim);
        for (std::size_t j = 0; j < dim && !is_new; ++j) found->second[j] += row[j];
        row += dim;
      }
    }
  }
  const MergedUpdate merged = merger.averaged();
  const Share& share = merged.share;
  CHECK(share.ids.size() == sums.size() && !merged.overflowed && !merger.disputed());
  CHECK(std::ranges::is_sorted(share.layout.dims));
  Row expected;
  for (std::size_t t = 0; t < share.tables.size(); ++t) {
    CHECK(std::ranges::is_sorted(share.ids_of(t), {}, [](Id id) { return bucket_of(id); }));
    for (const Id id : share.ids_of(t)) {
      for (const float sum : sums.at({share.tables[t], id})) expected.push_back(sum / 5);
    }
  }
  CHECK(same_bits({merged.gradients.begin(), merged.gradients.end()}, expected));
  return hash_of(expected);
}

}  // namespace

void test_transfer() {
  run_everywhere("rows in pieces", check_pieces);
  run("pieces that do not fit", check_refusals);
  run_everywhere("rows placed as they arrive", check_placing);
  run_everywhere("the trainers' merge", check_merge);
}

}  // namespace zch::test
