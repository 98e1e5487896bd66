// Four floats of a row, which a thread loads or stores with one 16-byte instruction if it can.
#pragma once

#include "common/initial.hpp"
#include "common/row_pointer.hpp"
#include "cuda/threads.hpp"

namespace zch::cuda {

struct alignas(16) Quad {
  float at[4];
};

// A sum that starts from this has the bits of one that starts as its first term.
inline Quad empty_sum() { return {{-0.0f, -0.0f, -0.0f, -0.0f}}; }

inline bool is_whole_quad(const float* row, int column, int dim) {
  return column + 4 <= dim && reinterpret_cast<std::uintptr_t>(row) % sizeof(Quad) == 0;
}

// Columns from `dim` on read as zeros.
inline Quad load_apart(const float* row, int column, int dim, Index stride) {
  Quad quad{};
  for (int i = 0; i < 4; ++i) {
    if (column + i < dim) quad.at[i] = row[(column + i) * stride];
  }
  return quad;
}

// `column` is a multiple of 4.
inline Quad load(const float* row, int column, int dim) {
  if (!is_whole_quad(row, column, dim)) return load_apart(row, column, dim, 1);
  const float4 four = *reinterpret_cast<const float4*>(row + column);
  return {{four.x, four.y, four.z, four.w}};
}

inline void store(float* row, int column, int dim, const Quad& quad) {
  if (is_whole_quad(row, column, dim)) {
    return __stwb(reinterpret_cast<float4*>(row + column),
                  float4{quad.at[0], quad.at[1], quad.at[2], quad.at[3]});
  }
  for (int i = 0; i < 4; ++i) {
    if (column + i < dim) row[column + i] = quad.at[i];
  }
}

// Null stands for zeros.
inline void copy_row(float* to, const float* from, int width, const Team& team) {
  for (int column = team.first_column(); column < width; column += team.stride()) {
    store(to, column, width, from ? load(from, column, width) : Quad{});
  }
}

inline bool is_whole_quad(const Half* row, int column, int dim) {
  return column + 4 <= dim && reinterpret_cast<std::uintptr_t>(row) % sizeof(std::uint64_t) == 0;
}

inline Quad load_weights(RowPointer row, int column, int dim) {
  if (!row.is_bfloat16()) return load(row.floats(), column, dim);
  Quad quad{};
  if (is_whole_quad(row.halves(), column, dim)) {
    const std::uint64_t four = *reinterpret_cast<const std::uint64_t*>(row.halves() + column);
    for (int i = 0; i < 4; ++i) quad.at[i] = from_bfloat16(four >> 16 * i);
    return quad;
  }
  for (int i = 0; i < 4; ++i) {
    if (column + i < dim) quad.at[i] = from_bfloat16(row.halves()[column + i]);
  }
  return quad;
}

// In bfloat16. `round(value, its column)` gives the bits.
template <class Round>
void store_halves(float* weights, int column, int dim, const Quad& quad, const Round& round) {
  Half* row = reinterpret_cast<Half*>(weights);
  std::uint64_t four = 0;
  for (int i = 0; i < 4; ++i) four |= std::uint64_t{round(quad.at[i], column + i)} << 16 * i;
  if (is_whole_quad(row, column, dim)) {
    *reinterpret_cast<std::uint64_t*>(row + column) = four;
    return;
  }
  for (int i = 0; i < 4; ++i) {
    if (column + i < dim) row[column + i] = four >> 16 * i;
  }
}

inline Quad initial_quad(const Initializer& initializer, Id id, int column) {
  Quad quad{};
  if (initializer.distribution == Distribution::kZeros) return quad;
  initializer.draw(initializer.stream_of(id), column, quad.at);
  return quad;
}

inline bool is_finite(float value) {
  return (std::bit_cast<std::uint32_t>(value) & 0x7f800000) != 0x7f800000;
}

// The rows of one table on one shard, among those of a batch. They lie end to end.
struct Segment {
  Index first_row, first_float, dim;
  Index table;  // Its place among the batch's.

  Index offset(Index row) const { return first_float + (row - first_row) * dim; }
};

struct Layout {
  const Segment* segments;
  Index segment_count, rows;

  const Segment& segment_of(Index row) const {
    return segments[last_at_or_below(row, segment_count,
                                     [&](Index s) { return segments[s].first_row; })];
  }
};

}  // namespace zch::cuda
