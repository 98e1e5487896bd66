// Rows of several widths in one flat array, and how threads share the work on them.
//
//     rows:    | 0  1  2 | 3  4 |        | 5  6  7  8 |
//     segment:      0        1       2          3
//
// A segment's rows have one dim, and it may be empty. In a batch it is one table on one shard.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "host/threads.hpp"

namespace zch {

template <class Starts>
std::size_t segment_at(const Starts& starts, std::size_t at) {
  return std::upper_bound(starts.begin(), starts.end(), at) - starts.begin() - 1;
}

// Calls visit(segment, begin, end) for each part of [begin, end) that lies in one segment.
template <class Starts, class Visit>
void for_segments(const Starts& starts, std::size_t begin, std::size_t end, const Visit& visit) {
  for (std::size_t segment = segment_at(starts, begin); begin < end; ++segment) {
    const std::size_t stop = std::min<std::size_t>(end, starts[segment + 1]);
    if (stop > begin) visit(segment, begin, stop);
    begin = stop;
  }
}

struct Layout {
  std::vector<std::int32_t> dims;
  std::vector<std::size_t> starts{0}, float_starts{0};  // One more than there are segments.

  void reserve(std::size_t segments) {
    dims.reserve(segments), starts.reserve(segments + 1), float_starts.reserve(segments + 1);
  }

  void add(std::size_t rows, std::int32_t dim) {
    dims.push_back(dim);
    starts.push_back(starts.back() + rows);
    float_starts.push_back(float_starts.back() + rows * dim);
  }

  std::size_t segments() const { return dims.size(); }
  std::size_t rows() const { return starts.back(); }
  std::size_t rows(std::size_t segment) const { return starts[segment + 1] - starts[segment]; }
  std::size_t floats() const { return float_starts.back(); }
  // Where a row of that segment begins in the flat array.
  std::size_t offset(std::size_t segment, std::size_t row) const {
    return float_starts[segment] + (row - starts[segment]) * dims[segment];
  }

  // The same for any row, or for the end.
  std::size_t offset(std::size_t row) const {
    return row < rows() ? offset(segment_at(starts, row), row) : floats();
  }
  // The row that has this float, or the end.
  std::size_t row_at(std::size_t offset) const {
    if (offset >= floats()) return rows();
    const std::size_t segment = segment_at(float_starts, offset);
    return starts[segment] + (offset - float_starts[segment]) / dims[segment];
  }
  // The floats of as many rows after the first `done` floats as fit in `most`, but of one at least.
  std::size_t whole_rows(std::size_t done, std::size_t most) const {
    if (most >= floats() - done) return floats() - done;
    return offset(std::max(row_at(done + most), row_at(done) + 1)) - done;
  }
  // Rows [first, last) alone.
  Layout slice(std::size_t first, std::size_t last) const {
    Layout part;
    for_segments(starts, first, last, [&](std::size_t segment, std::size_t from, std::size_t to) {
      part.add(to - from, dims[segment]);
    });
    return part;
  }

  // Calls kernel(segment, begin, end, dim) on all rows: threaded across segments, vectorized, and
  // with the usual dims as constants. The work on the rows reads `terms` rows in all.
  template <class Kernel>
  void run(std::size_t terms, const Kernel& kernel) const {
    if (rows() == 0) return;
    const std::size_t width = floats() / rows() * std::max<std::size_t>(1, terms / rows());
    for_rows(rows(), width, [&](std::size_t first, std::size_t last) {
      for_segments(starts, first, last, [&](std::size_t segment, std::size_t from, std::size_t to) {
        // A copy, so that the loops keep what it captured in registers.
        with_dim(dims[segment], [&](std::size_t dim) { Kernel{kernel}(segment, from, to, dim); });
      });
    });
  }
};

}  // namespace zch
