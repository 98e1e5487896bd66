// From each position's row to a row per bag, with the bits of csrc/host/pooling.cpp.
#include "common/dot.hpp"
#include "cuda/bags.hpp"
#include "cuda/quad.hpp"

namespace zch::cuda {

// So many rows are asked for before the first is used.
inline constexpr int kRowsAtOnce = 4;

struct FoundRows {
  const RowPointer* rows;           // Per position. Null stands for its ID's initial vector.
  const Initializer* initializers;  // Per table. Null makes those zeros.
};

// Per feature.
struct Output {
  float* rows;
  Index stride;  // In floats, from one bag's row to the next.
  // What its gradients need. Of a mean, per bag: its divisor. Of a maximum, per float: the position
  // that gave it.
  float* divisors;
  std::int32_t* winners;
};

inline Quad read(const Positions& positions, const FoundRows& found, const Feature& feature,
                 Index p, int column) {
  if (const RowPointer row = found.rows[p]) return load_weights(row, column, feature.dim);
  if (!found.initializers) return {};
  return initial_quad(found.initializers[feature.table], positions.ids[p], column);
}

// Four columns of one bag.
class Pool {
 public:
  Pool(const Positions& positions, const FoundRows& found, const Feature& feature, int column)
      : positions_(positions), found_(found), feature_(feature), column_(column) {}

  void add_up(Index first, Index last) {
    Index p = first;
    for (; p + kRowsAtOnce <= last; p += kRowsAtOnce) {
      if (add_stored(p)) continue;
      for (int i = 0; i < kRowsAtOnce; ++i) add_one(p + i);
    }
    for (; p < last; ++p) add_one(p);
  }

  // Of equal values the first wins.
  void take_maximum(Index first, Index last, std::int32_t* winners) {
    std::int32_t won[4] = {-1, -1, -1, -1};
    for (Index p = first; p < last; ++p) {
      if (positions_.features[p] == kNoFeature) continue;
      const Quad row = read(positions_, found_, feature_, p, column_);
      for (int i = 0; i < 4; ++i) {
        if (count == 0 || row.at[i] > value.at[i]) value.at[i] = row.at[i], won[i] = p;
      }
      ++count;
    }
    for (int i = 0; i < 4; ++i) {
      if (column_ + i < feature_.dim) winners[column_ + i] = won[i];
    }
  }

  Quad value = empty_sum();
  std::int32_t count = 0;  // Without the padding.

 private:
  // The usual case, without a branch between the loads. False if one of the IDs has no row.
  bool add_stored(Index p) {
    RowPointer rows[kRowsAtOnce];
    for (int i = 0; i < kRowsAtOnce; ++i) {
      rows[i] = positions_.features[p + i] == kNoFeature ? RowPointer(nullptr) : found_.rows[p + i];
    }
    for (const RowPointer row : rows) {
      if (!row) return false;
    }
    Quad quads[kRowsAtOnce];
    for (int i = 0; i < kRowsAtOnce; ++i) quads[i] = load_weights(rows[i], column_, feature_.dim);
    for (int i = 0; i < kRowsAtOnce; ++i) add(p + i, quads[i]);
    return true;
  }

  void add_one(Index p) {
    if (positions_.features[p] != kNoFeature)
      add(p, read(positions_, found_, feature_, p, column_));
  }

  void add(Index p, const Quad& row) {
    const float weight = positions_.weights ? positions_.weights[p] : 1.0f;
    // As on the host, a lone row keeps its very bits, also those of a NaN.
    const bool is_copy = count++ == 0 && !positions_.weights;
    for (int i = 0; i < 4; ++i)
      value.at[i] = is_copy ? row.at[i] : value.at[i] + weight * row.at[i];
  }

  const Positions& positions_;
  const FoundRows& found_;
  const Feature& feature_;
  const int column_;
};

// A team per bag. If the input was invalid, all outputs are NaN.
ZCH_KERNEL pool_bags(Bags bags, Index bag_count, Positions positions, FoundRows found,
                     const Output* outputs, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= bag_count) return;
  const Index f = last_at_or_below(team.row, bags.feature_count,
                                   [&](Index i) { return bags.features[i].first_bag; });
  const Feature& feature = bags.features[f];
  const Index bag = team.row - feature.first_bag;
  const int dim = feature.dim;
  float* out = outputs[f].rows + bag * outputs[f].stride;
  if (*bags.invalid) {
    const float nan = std::bit_cast<float>(0x7fc00000);
    for (int column = team.first_column(); column < dim; column += team.stride()) {
      store(out, column, dim, {{nan, nan, nan, nan}});
    }
    return;
  }

  const Index first = feature.first_position + bags.start_of(feature, bag);
  const Index last = feature.first_position + bags.start_of(feature, bag + 1);
  for (int column = team.first_column(); column < dim; column += team.stride()) {
    Pool pool(positions, found, feature, column);
    if (Pooling(feature.pooling) == Pooling::kMax) {
      pool.take_maximum(first, last, outputs[f].winners + bag * dim);
    } else {
      pool.add_up(first, last);
    }
    if (Pooling(feature.pooling) == Pooling::kMean) {
      const float divisor = std::max(1, pool.count);
      for (float& value : pool.value.at) value /= divisor;
      if (column == 0) outputs[f].divisors[bag] = divisor;
    }
    store(out, column, dim, pool.count == 0 ? Quad{} : pool.value);
  }
}

// Per feature: room for the rows of so many of its IDs.
struct Unpooled {
  float* rows;
  Index size;
};

// A team per position. Copies its row, or zeros for padding.
ZCH_KERNEL copy_unpooled(Bags bags, Positions positions, FoundRows found, const Unpooled* outputs,
                         Index team_size) {
  const Team team(thread_index(), team_size);
  const Index p = team.row;
  if (p >= positions.size) return;
  const Index f = last_at_or_below(p, bags.feature_count,
                                   [&](Index i) { return bags.features[i].first_position; });
  const Feature& feature = bags.features[f];
  const Index own = p - feature.first_position;
  if (own >= outputs[f].size) return;
  for (int column = team.first_column(); column < feature.dim; column += team.stride()) {
    const bool is_padding = positions.features[p] == kNoFeature;
    store(outputs[f].rows + own * feature.dim, column, feature.dim,
          is_padding ? Quad{} : read(positions, found, feature, p, column));
  }
}

// A thread for each of one feature's positions, with the `rows` that `copy_unpooled` gave.
ZCH_KERNEL weight_gradients(Positions positions, Index first, Index count, Index dim,
                            const float* rows, const float* gradients, float* out) {
  const Index own = thread_index(), p = first + own;
  if (own >= count) return;
  const bool is_padding = positions.features[p] == kNoFeature;
  out[own] = is_padding ? 0 : dot(rows + own * dim, gradients + positions.bags[p] * dim, dim);
}

}  // namespace zch::cuda
