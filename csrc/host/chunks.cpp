#include "host/chunks.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace zch::chunks {

using std::int64_t, std::size_t;

namespace {

void require(bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(fault);
}

bool is_possible(const int64_t* usage, const Limits& limits) {
  return usage[0] >= 1 && usage[0] <= limits.count && usage[1] >= 0 && usage[1] <= limits.step &&
         usage[2] >= 0 && usage[2] <= limits.clock;
}

struct Version {
  Id id;
  int64_t position;
  std::uint32_t order;  // Twice the layer, plus one for a pending line.
  bool is_removal;

  bool operator<(const Version& other) const {
    return id != other.id ? id < other.id : order < other.order;
  }
};

template <class Visit>
void for_each_version(std::span<const Layer> layers, const Visit& visit) {
  int64_t rows = 0, lines = 0;
  for (std::uint32_t number = 0; number < layers.size(); ++number) {
    const auto& [ids, pending] = layers[number];
    for (const Id id : ids) visit(Version{id, rows++, 2 * number, false});
    for (size_t at = 0; at + kPendingWidth <= pending.size(); at += kPendingWidth) {
      visit(Version{pending[at], lines++, 2 * number + 1, pending[at + 1] <= 0});
    }
  }
}

}  // namespace

void check(const Chunk& chunk, const Limits& limits) {
  require(chunk.usage.size() % kUsageWidth == 0 && chunk.pending.size() % kPendingWidth == 0,
          "an array has the wrong size");
  bool possible = true, owned = true;
  for (const Id id : chunk.ids) owned &= limits.buckets.holds(bucket_of(id));
  for (size_t at = 0; at < chunk.usage.size(); at += kUsageWidth) {
    possible &= is_possible(&chunk.usage[at], limits);
  }
  for (size_t at = 0; at < chunk.pending.size(); at += kPendingWidth) {
    const int64_t* usage = &chunk.pending[at + 1];
    const bool is_removal = (usage[0] | usage[1] | usage[2]) == 0;
    possible &= is_possible(usage, limits) || (is_removal && limits.removals);
    owned &= limits.buckets.holds(bucket_of(chunk.pending[at]));
  }
  require(possible, "a count, step or clock is out of range");
  for (size_t at = 0; at < chunk.counters.size(); ++at) {
    const int64_t value = chunk.counters[at];
    require(value >= 0 && value <= limits.counter, "a counter is negative or too large");
    owned &= at % kCountersWidth != 0 || limits.buckets.holds(value);
  }
  for (const int64_t bucket : chunk.whole) owned &= limits.buckets.holds(bucket);
  require(owned, "a record belongs to another bucket");
}

std::array<std::vector<int64_t>, 2> last_versions(std::span<const Layer> layers,
                                                  int64_t first_bucket, Int64s first_layers,
                                                  bool keep_removals) {
  // A counting sort by bucket. Filling moves each bucket's start on to its end.
  std::vector<size_t> next(first_layers.size() + 1);
  const auto line_of = [&](Id id) { return static_cast<size_t>(bucket_of(id) - first_bucket); };
  for_each_version(layers, [&](const Version& version) {
    require(line_of(version.id) < first_layers.size(), "a record belongs to another bucket");
    ++next[line_of(version.id) + 1];
  });
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Version> versions(next.back());
  for_each_version(layers, [&](const Version& v) { versions[next[line_of(v.id)]++] = v; });

  std::array<std::vector<int64_t>, 2> kept;
  auto begin = versions.begin();
  for (size_t line = 0; line < first_layers.size(); ++line) {
    const auto end = versions.begin() + static_cast<std::ptrdiff_t>(next[line]);
    // The first layer is sorted already, and is usually most of the bucket.
    const auto rest = std::is_sorted_until(begin, end);
    std::sort(rest, end);
    std::inplace_merge(begin, rest, end);
    for (; begin != end; ++begin) {
      const bool is_last = begin + 1 == end || begin[1].id != begin->id;
      const bool counts = begin->order / 2 >= first_layers[line];
      if (is_last && counts && (keep_removals || !begin->is_removal)) {
        kept[begin->order % 2].push_back(begin->position);
      }
    }
  }
  return kept;
}

void gather(std::span<const std::span<const std::byte>> sources, size_t line_bytes,
            Int64s positions, std::byte* out) {
  if (line_bytes == 0) return;
  std::vector<int64_t> starts{0};
  for (const auto& source : sources) {
    starts.push_back(starts.back() + static_cast<int64_t>(source.size() / line_bytes));
  }
  for (size_t at = 0, lines; at < positions.size(); at += lines) {
    const int64_t first = positions[at];
    require(first >= 0 && first < starts.back(), "a position is out of range");
    const auto end = std::ranges::upper_bound(starts, first);
    // Neighbours in one source go in one copy.
    int64_t stop = first + 1;
    for (lines = 1;
         at + lines < positions.size() && positions[at + lines] == stop && stop < *end;) {
      ++lines, ++stop;
    }
    const std::byte* source = sources[end - starts.begin() - 1].data();
    std::memcpy(out + at * line_bytes, source + (first - end[-1]) * line_bytes, lines * line_bytes);
  }
}

}  // namespace zch::chunks
