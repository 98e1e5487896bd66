#include "host/batch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>

#include "host/probe_hash.hpp"
#include "host/threads.hpp"

namespace zch {
namespace {

constexpr std::size_t kIdsPerPart = 8192, kMostParts = 8;
// A run of about so many entries has a hash table that fits the first-level cache.
constexpr std::int32_t kRun = 192;

// Sorts the positions by shard, table and bucket first, so that the hash tables stay small. An
// *entry* is a place in that order. Each phase has a part per thread: a range of positions or of
// entries. No result depends on their number.
class Deduplication {
 public:
  Deduplication(Batch& batch, std::size_t world_size)
      : out_(batch),
        ids_(batch.bags.ids.data()),
        size_(batch.bags.positions()),
        tables_(batch.bags.table_starts.size() - 1),
        world_size_(world_size),
        parts_(std::clamp<std::size_t>(size_ / kIdsPerPart, 1,
                                       std::min<std::size_t>(thread_count(), kMostParts))),
        buckets_(size_),
        sorted_(size_),
        ranks_(size_) {}

  // Returns the number of distinct IDs in each segment.
  std::vector<std::size_t> run() {
    cut_pieces();
    each_part(&Deduplication::count);
    place_entries();
    each_part(&Deduplication::sort);
    each_part(&Deduplication::collect);
    close_up();
    each_part(&Deduplication::invert);
    std::vector<std::size_t> sizes(world_size_ * tables_);
    for (const Run& run : runs_) sizes[run.segment] += run.distinct;
    return sizes;
  }

 private:
  // The positions of one table in one part.
  struct Piece {
    std::size_t table, begin, end;
  };
  // The entries of some whole buckets of one segment.
  struct Run {
    std::int32_t begin, end;
    std::size_t segment;
    std::int32_t distinct = 0;
  };
  using PerBucket = std::array<std::int32_t, kBuckets>;

  void each_part(void (Deduplication::*phase)(std::size_t)) {
    parallel_for(parts_, 1, [&](std::size_t begin, std::size_t end) {
      while (begin < end) (this->*phase)(begin++);
    });
  }

  std::int32_t first_of(std::size_t part) const { return size_ * part / parts_; }

  void cut_pieces() {
    for (std::size_t part = 0; part < parts_; ++part) {
      for_segments(out_.bags.table_starts, first_of(part), first_of(part + 1),
                   [&](auto... piece) { pieces_.push_back({piece...}); });
      first_piece_[part + 1] = pieces_.size();
    }
    next_ = Buffer<PerBucket>(pieces_.size());
  }

  void count(std::size_t part) {
    const Id* __restrict ids = ids_;
    std::uint16_t* __restrict buckets = buckets_.data();
    vectorized([=, begin = first_of(part), end = first_of(part + 1)] {
      for (std::int32_t i = begin; i < end; ++i) buckets[i] = bucket_of(ids[i]);
    });
    for (std::size_t p = first_piece_[part]; p < first_piece_[part + 1]; ++p) {
      PerBucket& counts = next_[p] = {};
      for (std::size_t i = pieces_[p].begin; i < pieces_[p].end; ++i) ++counts[buckets[i]];
    }
  }

  // Turns each piece's counts into its first entries, and cuts the entries into runs.
  void place_entries() {
    const std::size_t share = kBuckets / world_size_;
    std::int32_t end = 0;
    for (std::size_t rank = 0; rank < world_size_; ++rank) {
      for (std::size_t first = 0, last = 0; first < pieces_.size(); first = last) {
        while (last < pieces_.size() && pieces_[last].table == pieces_[first].table) ++last;
        const std::size_t segment = rank * tables_ + pieces_[first].table;
        end =
            place_segment(next_.span(first, last), rank * share, (rank + 1) * share, segment, end);
      }
    }
  }

  std::int32_t place_segment(std::span<PerBucket> pieces, std::size_t bucket, std::size_t stop,
                             std::size_t segment, std::int32_t end) {
    while (bucket < stop) {
      const std::int32_t begin = end;
      for (; bucket < stop && end - begin < kRun; ++bucket) {
        end += std::exchange(pieces[0][bucket], end);
        for (PerBucket& next : pieces.subspan(1)) end += std::exchange(next[bucket], end);
      }
      if (end > begin) runs_.push_back({begin, end, segment});
    }
    return end;
  }

  // Until `invert`, the inverse says where each position's entry is.
  void sort(std::size_t part) {
    const std::uint16_t* buckets = buckets_.data();
    std::int32_t *sorted = sorted_.data(), *entries = out_.inverse.data();
    for (std::size_t p = first_piece_[part]; p < first_piece_[part + 1]; ++p) {
      PerBucket& next = next_[p];
      for (std::size_t i = pieces_[p].begin, end = pieces_[p].end; i < end; ++i) {
        sorted[entries[i] = next[buckets[i]]++] = i;
      }
    }
  }

  std::span<Run> runs_of(std::size_t part) {
    const auto from = [&](std::size_t p) {
      return std::ranges::lower_bound(runs_, first_of(p), {}, &Run::begin);
    };
    return {from(part), from(part + 1)};
  }

  // Sparse while it fits the cache, as a collision costs a mispredicted branch.
  static std::size_t cells_for(const Run& run) {
    const std::size_t entries = run.end - run.begin;
    return std::bit_ceil(std::max(12 * std::min<std::size_t>(entries, 3 * kRun), 2 * entries));
  }

  // A part writes its IDs from where its entries begin, as it cannot know the earlier parts' sum.
  void collect(std::size_t part) {
    const auto runs = runs_of(part);
    if (runs.empty()) return;
    std::size_t most = 0;
    for (const Run& run : runs) most = std::max(most, cells_for(run));
    std::vector<std::int32_t> cells(most, -1);  // Open addressing, of indices into the output.
    std::int32_t first = runs.front().begin;
    for (Run& run : runs) {
      first += run.distinct = collect_run(run, first, std::span(cells).first(cells_for(run)));
    }
  }

  // What earlier runs left in the cells is below `first`, and counts as free.
  std::int32_t collect_run(const Run& run, std::int32_t first, std::span<std::int32_t> cells) {
    const ProbeHash probe = ProbeHash::of_process();
    const std::int32_t begin = run.begin, end = run.end, *sorted = sorted_.data();
    std::int32_t *ranks = ranks_.data(), *starts = out_.starts.data();
    std::uint32_t* counts = out_.counts.data();
    Id* distinct = out_.ids.data();
    std::int32_t next = first;
    // The run's IDs first, in the room for its output, so that no probe waits for one.
    Id* gathered = distinct + first;
    for (std::int32_t e = begin; e < end; ++e) gathered[e - begin] = ids_[sorted[e]];
    for (std::int32_t e = begin; e < end; ++e) {
      const Id id = gathered[e - begin];
      std::size_t at = (probe(id) >> 32) & (cells.size() - 1);
      while (cells[at] >= first && distinct[cells[at]] != id) at = (at + 1) & (cells.size() - 1);
      if (cells[at] < first) {
        distinct[next] = id;
        counts[next] = 1;
        ranks[e] = cells[at] = next++;
      } else {
        ++counts[ranks[e] = cells[at]];
      }
    }
    for (std::int32_t k = first, total = begin; k < next; ++k) starts[k] = total += counts[k];
    std::int32_t* positions = out_.positions.data();
    for (std::int32_t e = end; e-- > begin;) positions[--starts[ranks[e]]] = sorted[e];
    return next - first;
  }

  void close_up() {
    std::int32_t distinct = 0;
    for (std::size_t part = 0; part < parts_; ++part) {
      const auto runs = runs_of(part);
      if (runs.empty()) continue;
      const std::int32_t begin = runs.front().begin, gap = begin - distinct;
      std::int32_t end = begin;
      for (const Run& run : runs) end += run.distinct;
      if (gap > 0) {
        const auto move = [&](auto* array) {
          std::copy(array + begin, array + end, array + distinct);
        };
        move(out_.ids.data()), move(out_.counts.data()), move(out_.starts.data());
        for (std::int32_t& rank : ranks_.span(begin, runs.back().end)) rank -= gap;
      }
      distinct += end - begin;
    }
    out_.starts[distinct] = size_;
    out_.ids.shorten(distinct), out_.counts.shorten(distinct), out_.starts.shorten(distinct + 1);
  }

  void invert(std::size_t part) {
    const std::int32_t* ranks = ranks_.data();
    for (std::int32_t& entry : out_.inverse.span(first_of(part), first_of(part + 1))) {
      entry = ranks[entry];
    }
  }

  Batch& out_;
  const Id* const ids_;
  const std::size_t size_, tables_, world_size_, parts_;
  Buffer<std::uint16_t> buckets_;  // Per position.
  Buffer<std::int32_t> sorted_;    // Per entry: its position.
  Buffer<std::int32_t> ranks_;     // Per entry: where its ID is in the output.
  std::vector<Piece> pieces_;
  std::size_t first_piece_[kMostParts + 1] = {};
  Buffer<PerBucket> next_;  // Per piece: first its counts, then the next entry of each bucket.
  std::vector<Run> runs_;
};

}  // namespace

Batch::Batch(std::span<const TableNumber> tables, std::span<const std::int32_t> dims,
             std::span<const FeatureInput> features, std::span<const Id> given,
             std::span<const std::int64_t> offsets, std::size_t world_size, bool side_by_side)
    : bags((check_tables(tables, dims), dims), features, given, offsets),
      ids(bags.positions()),
      counts(bags.positions()),
      inverse(bags.positions()),
      positions(bags.positions()),
      starts(bags.positions() + 1) {
  if (world_size == 0 || kBuckets % world_size != 0) {
    throw std::invalid_argument("the world size must divide 768");
  }
  for (std::size_t s = 0; side_by_side && s < bags.layout.segments(); ++s) {
    if (bags.layout.rows(s) != bags.layout.rows(0)) {
      throw std::invalid_argument("outputs side by side need as many bags each");
    }
    joint_width += bags.layout.dims[s];
  }
  const std::vector<std::size_t> sizes = Deduplication(*this, world_size).run();
  layout.reserve(sizes.size());
  shares.resize(world_size);
  for (Share& share : shares) {
    const std::size_t first = layout.rows();
    share.tables.assign(tables.begin(), tables.end());
    share.layout.reserve(dims.size());
    for (const std::int32_t dim : dims) {
      share.layout.add(sizes[layout.segments()], dim);
      layout.add(sizes[layout.segments()], dim);
    }
    share.ids = ids.span(first, layout.rows());
  }
}

Buffer<std::uint32_t> Batch::total_counts(const std::uint32_t* given) const {
  Buffer<std::uint32_t> totals(ids.size());
  for (std::size_t k = 0; k < ids.size(); ++k) {
    std::uint64_t total = 0;
    for (const std::int32_t p : positions.span(starts[k], starts[k + 1])) {
      total += given[bags.sources[p]];
    }
    totals[k] = std::min<std::uint64_t>(total, UINT32_MAX);
  }
  return totals;
}

Buffer<std::uint32_t> Batch::counts_in(const bool* chosen) const {
  Buffer<std::uint32_t> totals(ids.size());
  std::fill_n(totals.data(), totals.size(), 0);
  for (std::size_t s = 0; s < bags.order.size(); ++s) {
    if (!chosen[bags.order[s]]) continue;
    const auto first = bags.starts[bags.layout.starts[s]],
               end = bags.starts[bags.layout.starts[s + 1]];
    for (const std::int32_t k : inverse.span(first, end)) ++totals[k];
  }
  return totals;
}

}  // namespace zch
