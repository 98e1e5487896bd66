// Pooling and gradient sums against plain loops, bit for bit.
#include <cmath>
#include <map>

#include "calls.hpp"
#include "host/pooling.hpp"

namespace zch::test {
namespace {

using Row = std::vector<float>;
using Key = std::pair<std::size_t, Id>;  // A table and an ID.

// The first term is the sum, so a lone -0.0 keeps its sign.
void add(Row& sum, const Row& term, float weight) {
  const bool first = sum.empty();
  sum.resize(term.size());
  for (std::size_t j = 0; j < term.size(); ++j) {
    sum[j] = first ? weight * term[j] : sum[j] + weight * term[j];
  }
}

struct Model {
  const Call& call;
  const std::size_t gap;  // Floats between one bag's gradient and the next.
  std::vector<float> weights, pooled;
  std::vector<Row> gradients;  // Per feature.
  std::map<Key, Row> rows, sums;

  Model(const Call& given, bool weighted, std::size_t floats_between)
      : call(given), gap(floats_between), weights(call.ids.size(), 1.0f) {
    Random random(call.ids.size());
    for (std::size_t f = 0; f < call.features.size(); ++f) {
      const FeatureInput& feature = call.features[f];
      gradients.push_back(random.floats(call.bags_in(f) * stride(f)));
      for (std::size_t at = feature.start; at < feature.stop; ++at) {
        if (weighted && feature.pooling == Pooling::kSum) weights[at] = random.floats(1)[0];
        Row& row = rows[{feature.table, call.ids[at]}];
        if (row.empty()) row = random.floats(call.dims[feature.table]);
        row[0] = row[0] > 0;  // So that maxima tie.
      }
    }
    for (const Call::Bag& bag : call.bags()) take(bag);
  }

  std::size_t stride(std::size_t f) const { return call.dims[call.features[f].table] + gap; }

  void take(const Call::Bag& bag) {
    const FeatureInput& feature = call.features[bag.feature];
    const std::size_t dim = call.dims[feature.table], length = bag.sources.size();
    const auto key = [&](std::size_t i) { return Key{feature.table, call.ids[bag.sources[i]]}; };
    const float* first = &gradients[bag.feature][bag.row * stride(bag.feature)];
    Row out;
    std::vector<Row> terms(length, Row(first, first + dim));
    for (std::size_t i = 0; i < length; ++i) add(out, rows.at(key(i)), weights[bag.sources[i]]);
    out.resize(dim);
    for (std::size_t j = 0; j < dim && length > 0; ++j) {
      if (feature.pooling == Pooling::kMean) {
        out[j] /= length;
        for (Row& term : terms) term[j] /= length;
      } else if (feature.pooling == Pooling::kMax) {
        std::size_t best = 0;
        for (std::size_t i = 1; i < length; ++i) {
          if (rows.at(key(i))[j] > rows.at(key(best))[j]) best = i;
        }
        out[j] = rows.at(key(best))[j];
        for (std::size_t i = 0; i < length; ++i) terms[i][j] = i == best ? 0.0f + first[j] : 0.0f;
      }
    }
    pooled.insert(pooled.end(), out.begin(), out.end());
    for (std::size_t i = 0; i < length; ++i) add(sums[key(i)], terms[i], weights[bag.sources[i]]);
  }
};

std::vector<Key> keys_of(const Batch& batch) {
  std::vector<Key> keys;
  for (const Share& share : batch.shares) {
    for (std::size_t t = 0; t < share.tables.size(); ++t) {
      for (const Id id : share.ids_of(t)) keys.emplace_back(t, id);
    }
  }
  return keys;
}

void compare(const std::string& name, const Call& call, std::size_t world_size, bool weighted,
             std::size_t gap, bool copy) {
  const Model model(call, weighted, gap);
  const float* weights = weighted ? model.weights.data() : nullptr;
  const Batch batch = call.batch(world_size);
  std::vector<RowPointer> rows;
  Row expected;
  for (const Key& key : keys_of(batch)) {
    rows.push_back(model.rows.at(key).data());
    expected.insert(expected.end(), model.sums.at(key).begin(), model.sums.at(key).end());
  }
  run_everywhere("pooling, " + name, [&] {
    Row pooled(batch.bags.layout.floats(), NAN), whole(expected.size(), NAN), by_rank(whole);
    std::vector<std::int32_t> winners(batch.bags.max_starts.back());
    std::vector<float*> outputs(batch.bags.layout.segments());
    for (std::size_t s = 0; s < outputs.size(); ++s)
      outputs[batch.bags.order[s]] = pooled.data() + batch.bags.layout.float_starts[s];
    pool(batch, rows.data(), weights, outputs.data(), winners.data());
    CHECK(same_bits(pooled, model.pooled));

    std::vector<Row> own = model.gradients;
    std::vector<BagGradients> gradients;
    for (std::size_t f = 0; f < own.size(); ++f)
      gradients.push_back({own[f].data(), model.stride(f)});
    const GradientSums sums(batch, gradients, weights, winners.data(), copy);
    if (copy) own.clear();
    CHECK(sums.add_up(whole.data()) && same_bits(whole, expected));
    CHECK(sums.are_moderate() || (gap > 0 && !copy));
    float* out = by_rank.data();
    for (std::size_t rank = 0; rank < world_size; ++rank) {
      CHECK(sum_terms(batch.shares[rank].layout, sums.of_rank(rank), out));
      out += batch.shares[rank].layout.floats();
    }
    CHECK(same_bits(by_rank, expected));
    return hash_of(pooled, hash_of(whole));
  });
}

// One ID twice in one bag, or in two if it is unpooled.
std::uint64_t large_terms_are_not_moderate() {
  for (const Pooling pooling : {Pooling::kNone, Pooling::kSum, Pooling::kMean, Pooling::kMax}) {
    Call call;
    call.add_unpooled(call.add_table(1), {5, 5});
    call.offsets = {0}, call.features[0].pooling = pooling, call.features[0].stop_offset = 1;
    const Batch batch = call.batch(1);
    const std::int32_t winner = 0;
    const auto outcome = [&](float value, float weight, bool copy) {
      const float values[] = {value, value}, weights[] = {weight, weight};
      const BagGradients gradients{values, 1};
      const GradientSums sums(batch, {&gradients, 1}, weights, &winner, copy);
      float sum;
      return std::pair(sums.are_moderate(), sums.add_up(&sum));
    };
    for (const bool copy : {false, true}) {
      const bool doubles = pooling <= Pooling::kSum;
      CHECK(outcome(0x1p39f, 0x1p39f, copy) == std::pair(true, true));
      CHECK(outcome(1, 0x1p40f, copy) == std::pair(false, true));
      CHECK(outcome(0x1p127f, 1, copy) == std::pair(false, !doubles));
      CHECK(outcome(NAN, 1, copy) == std::pair(false, false));
    }
  }
  return 0;
}

// A max-pooled feature whose bags are all empty has no terms to copy.
void a_copy_never_reads_the_gradients_again() {
  Call call;
  call.offsets = {0, 0};
  call.features.push_back({call.add_table(1), 0, 0, Pooling::kMax, 0, 2});
  const Batch batch = call.batch(1);
  float values[] = {1, 1};
  const std::int32_t winners[] = {0, 0};
  const BagGradients gradients{values, 1};
  const GradientSums sums(batch, {&gradients, 1}, nullptr, winners, true);
  values[0] = NAN;
  CHECK(sums.are_moderate());
}

}  // namespace

void test_pooling() {
  compare("nothing", {}, 1, false, 0, false);
  for (std::size_t variant = 0; variant < 8; ++variant) {
    Random random(variant);
    const Call call = mixed_call(random, {1, 3, 16, 17, 32, 64, 67, 128}, 40, 10);
    compare("variant " + std::to_string(variant), call, 1 + variant % 3, variant & 1, variant & 2,
            variant & 4);
  }
  Random random(8);
  compare("on threads", mixed_call(random, {3, 64, 67}, 14, 1500), 3, true, 0, false);
  compare("wide rows", mixed_call(random, {2049, kMaxDim}, 8, 4), 1, false, 0, true);
  run_everywhere("large terms are not moderate", large_terms_are_not_moderate);
  run("a copy never reads the gradients again", a_copy_never_reads_the_gradients_again);
}

}  // namespace zch::test
