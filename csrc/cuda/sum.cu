// Each distinct ID's summed gradient, in the order of csrc/host/pooling.cpp, and whether it is
// finite.
//
// The order leaves one chain of additions per column, so a team adds up an ID by itself. For a
// *hot* ID that team would wait on memory for long after the rest of the GPU is done. So a hot ID
// gets a block for every 8 columns: all its threads fetch terms, and 8 of them add. Those blocks
// come first in the grid, and the other IDs fill the GPU beside them.
#include "cuda/bags.hpp"
#include "cuda/quad.hpp"

namespace zch::cuda {

inline constexpr int kTermsAtOnce = 2;
inline constexpr int kHotColumns = 8, kHotQuads = kHotColumns / 4;
inline constexpr int kHotTerms = kBlock / kHotQuads * kTermsAtOnce;  // Fetched in one round.

// The gradients of one feature's bags.
struct Gradient {
  const float* rows;
  Index row_stride, column_stride;
  // As `pool_bags` left them, or null.
  const float* divisors;
  const std::int32_t* winners;
};

struct Terms {
  const Gradient* gradients;      // Per feature.
  const std::int32_t* positions;  // ID by ID.
  const std::int32_t* starts;
};

struct HotPart {
  Index row, column;
};

struct HotIds {
  Index threshold;  // An ID with more terms is hot.
  const HotPart* parts;
  Index part_count;
};

struct Sums {
  Layout layout;
  float* flat;
  std::int32_t* overflows;  // Per table: whether a sum is not finite.
};

// Where a term comes from. To know this for several before any is loaded keeps more loads in
// flight.
struct Source {
  Source() = default;
  Source(const Positions& positions, const Terms& terms, Index k)
      : position(terms.positions[k]),
        bag(positions.bags[position]),
        gradient(&terms.gradients[positions.features[position]]) {}

  Quad load_bag(int column, int dim) const {
    const float* row = gradient->rows + bag * gradient->row_stride;
    const Index stride = gradient->column_stride;
    return stride == 1 ? load(row, column, dim) : load_apart(row, column, dim, stride);
  }

  Quad term_of(Quad quad, const Positions& positions, int column, int dim) const {
    if (gradient->divisors) {
      for (float& value : quad.at) value /= gradient->divisors[bag];
    }
    if (gradient->winners) {
      const std::int32_t* winners = gradient->winners + Index{bag} * dim + column;
      for (int i = 0; i < 4; ++i) {
        const bool won = column + i < dim && winners[i] == position;
        quad.at[i] = won ? 0.0f + quad.at[i] : 0.0f;  // As in torch, -0.0 becomes 0.0.
      }
    }
    if (positions.weights) {
      for (float& value : quad.at) value = positions.weights[position] * value;
    }
    return quad;
  }

  std::int32_t position, bag;
  const Gradient* gradient;
};

// Terms k, k + step and so on. Those from `end` on change no sum.
inline void fetch(const Positions& positions, const Terms& terms, Index k, Index step, Index end,
                  int column, int dim, Quad (&quads)[kTermsAtOnce]) {
  Source sources[kTermsAtOnce];
  ZCH_UNROLL
  for (int i = 0; i < kTermsAtOnce; ++i) {
    sources[i] = Source(positions, terms, std::min(k + i * step, end - 1));
  }
  ZCH_UNROLL
  for (int i = 0; i < kTermsAtOnce; ++i) {
    quads[i] = k + i * step < end ? sources[i].load_bag(column, dim) : empty_sum();
  }
  ZCH_UNROLL
  for (int i = 0; i < kTermsAtOnce; ++i) {
    if (k + i * step < end) quads[i] = sources[i].term_of(quads[i], positions, column, dim);
  }
}

inline void store_checked(const Sums& sums, const Segment& segment, Index row, int column,
                          const Quad& quad) {
  store(sums.flat + segment.offset(row), column, segment.dim, quad);
  bool finite = true;
  for (int i = 0; i < 4; ++i) finite &= column + i >= segment.dim || is_finite(quad.at[i]);
  if (!finite) atomicOr(&sums.overflows[segment.table], 1);
}

inline void sum_by_team(const Positions& positions, const Terms& terms, const Sums& sums,
                        const Team& team) {
  const Segment& segment = sums.layout.segment_of(team.row);
  const Index first = terms.starts[team.row], end = terms.starts[team.row + 1];
  for (int column = team.first_column(); column < segment.dim; column += team.stride()) {
    Quad sum = empty_sum(), quads[kTermsAtOnce];
    for (Index k = first; k < end; k += kTermsAtOnce) {
      fetch(positions, terms, k, 1, end, column, segment.dim, quads);
      for (const Quad& quad : quads) {
        for (int i = 0; i < 4; ++i) sum.at[i] += quad.at[i];
      }
    }
    store_checked(sums, segment, team.row, column, sum);
  }
}

inline void sum_by_block(const Positions& positions, const Terms& terms, const Sums& sums,
                         const HotPart& part) {
  __shared__ Quad fetched[kHotTerms][kHotQuads];
  constexpr int kStep = kBlock / kHotQuads;
  const Segment& segment = sums.layout.segment_of(part.row);
  const Index first = terms.starts[part.row], end = terms.starts[part.row + 1];
  const int term = threadIdx.x / kHotQuads, quad = threadIdx.x % kHotQuads;
  const bool adds = threadIdx.x < kHotColumns && part.column + threadIdx.x < segment.dim;
  float sum = -0.0f;
  for (Index k = first; k < end; k += kHotTerms) {
    // The other warps fetch the next round while the first still adds the last.
    Quad quads[kTermsAtOnce];
    fetch(positions, terms, k + term, kStep, end, part.column + 4 * quad, segment.dim, quads);
    __syncthreads();
    for (int i = 0; i < kTermsAtOnce; ++i) fetched[term + i * kStep][quad] = quads[i];
    __syncthreads();
    const int count = adds ? std::min(end - k, Index{kHotTerms}) : 0;
    for (int i = 0; i < count; ++i) sum += fetched[i][threadIdx.x / 4].at[threadIdx.x % 4];
  }
  if (!adds) return;
  sums.flat[segment.offset(part.row) + part.column + threadIdx.x] = sum;
  if (!is_finite(sum)) atomicOr(&sums.overflows[segment.table], 1);
}

// A block per part of a hot ID, and then a team per ID. Most IDs have one or two terms, so it takes
// many warps to keep memory busy, and the bounds leave each so few registers that 32 fit.
ZCH_KERNEL __launch_bounds__(kBlock, 4)
    sum_gradients(Positions positions, Terms terms, HotIds hot, Sums sums, Index team_size) {
  if (blockIdx.x < hot.part_count)
    return sum_by_block(positions, terms, sums, hot.parts[blockIdx.x]);
  const Team team(thread_index() - hot.part_count * kBlock, team_size);
  if (team.row >= sums.layout.rows) return;
  if (terms.starts[team.row + 1] - terms.starts[team.row] > hot.threshold) return;
  sum_by_team(positions, terms, sums, team);
}

// A team per ID. It checks the quotients anew.
ZCH_KERNEL divide_sums(Sums sums, double divisor, Index team_size) {
  const Team team(thread_index(), team_size);
  if (team.row >= sums.layout.rows) return;
  const Segment& segment = sums.layout.segment_of(team.row);
  for (int column = team.first_column(); column < segment.dim; column += team.stride()) {
    Quad quad = load(sums.flat + segment.offset(team.row), column, segment.dim);
    for (float& value : quad.at) value /= static_cast<float>(divisor);
    store_checked(sums, segment, team.row, column, quad);
  }
}

}  // namespace zch::cuda
