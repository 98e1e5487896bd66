// Chunks and summaries. A call may be for a few records, so small ones keep the GIL: handing it to
// another thread and back would cost more than they do.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include <cstring>
#include <deque>
#include <limits>

#include "host/chunks.hpp"
#include "host/summary.hpp"
#include "python/buffer.hpp"

namespace zch::python {

void bind_shard_file(nb::module_& m);

namespace {

using Int64s = const Array<const int64_t>&;

constexpr size_t kSmallBytes = 1 << 16;

template <class Work>
auto without_gil_if_large(size_t bytes, const Work& work) {
  return bytes < kSmallBytes ? work() : without_gil(work);
}

// Counts and checksums records bucket by bucket. The hash is the xxhash package's, so that there is
// one implementation of it.
class BucketHasher {
 public:
  BucketHasher(int64_t first_bucket, Array<int64_t> lines, nb::object hash, nb::object new_hasher)
      : first_bucket_(first_bucket),
        lines_(std::move(lines)),
        hash_(std::move(hash)),
        new_hasher_(std::move(new_hasher)) {}

  // Returns the line after the last record's. The first column's lines begin with their ID.
  size_t add(bool pending, size_t count, const nb::tuple& columns) {
    const size_t first_column = pending ? kColumns - 1 : 0;
    if (count == 0 || columns.size() != (pending ? 1 : kColumns - 1)) {
      throw std::invalid_argument("an array has the wrong size");
    }
    const int64_t open_line = last_[pending].first;
    const std::vector<Run> runs = find_runs(BufferView(columns[0]).bytes(), count, last_[pending]);
    for (const Run& run : runs) field(run.line, pending) += static_cast<int64_t>(run.count);
    for (size_t number = 0; number < columns.size(); ++number) {
      hash_column(first_column + number, BufferView(columns[number]).bytes(), count, runs,
                  open_line);
    }
    return static_cast<size_t>(runs.back().line) + 1;
  }

 private:
  static constexpr size_t kColumns = summary::kWhole - summary::kChecksums;
  using Key = std::pair<int64_t, Id>;  // The line, and the ID.
  struct Run {
    int64_t line;
    size_t count;
  };

  int64_t& field(int64_t line, size_t number) {
    return lines_.data()[static_cast<size_t>(line) * summary::kWidth + number];
  }

  std::vector<Run> find_runs(Bytes keys, size_t count, Key& last) const {
    const size_t width = keys.size() / count;
    if (width < sizeof(Id)) throw std::invalid_argument("an array has the wrong size");
    const auto lines = static_cast<int64_t>(lines_.size() / summary::kWidth);
    std::vector<Run> runs;
    for (size_t at = 0; at < count; ++at) {
      Id id;
      std::memcpy(&id, &keys[at * width], sizeof id);
      const Key key{bucket_of(id) - first_bucket_, id};
      if (key <= last || key.first >= lines)
        throw std::invalid_argument("records are out of order");
      if (runs.empty() || runs.back().line != key.first) runs.push_back({key.first, 0});
      ++runs.back().count;
      last = key;
    }
    return runs;
  }

  void hash_column(size_t column, Bytes data, size_t count, const std::vector<Run>& runs,
                   int64_t open_line) {
    const size_t width = data.size() / count;
    if (width == 0) return;
    nb::object& hasher = hashers_[column];
    for (const Run& run : runs) {
      const size_t size = run.count * width;
      char* start = const_cast<char*>(reinterpret_cast<const char*>(data.data()));
      const auto part = nb::steal(PyMemoryView_FromMemory(start, size, PyBUF_READ));
      if (!part) throw nb::python_error();
      data = data.subspan(size);
      // A bucket may span chunks, so the last one's hash stays open. A hasher also frees the GIL.
      const bool continues = run.line == open_line && hasher;
      nb::object checksum;
      if (continues || &run == &runs.back() || size >= kSmallBytes) {
        if (!continues) hasher = new_hasher_();
        hasher.attr("update")(part);
        checksum = hasher.attr("intdigest")();
      } else {
        checksum = hash_(part);
      }
      field(run.line, summary::kChecksums + column) =
          static_cast<int64_t>(nb::cast<std::uint64_t>(checksum));
    }
  }

  static constexpr Key kBeforeAll{-1, std::numeric_limits<Id>::max()};
  int64_t first_bucket_;
  Array<int64_t> lines_;
  nb::object hash_, new_hasher_;
  std::array<nb::object, kColumns> hashers_;
  std::array<Key, 2> last_{kBeforeAll, kBeforeAll};
};

size_t stored_width(size_t width) {
  if (width != summary::kWhole && width != summary::kWidth) {
    throw std::invalid_argument("a summary has the wrong width");
  }
  return width;
}

void bind_summaries(nb::module_& m) {
  nb::class_<BucketHasher>(m, "BucketHasher")
      .def(nb::init<int64_t, Array<int64_t>, nb::object, nb::object>())
      .def("add", &BucketHasher::add);
  m.def("decode_summary", [](Int64s stored, size_t width, const Array<int64_t>& out) {
    const auto t = summary::decode(view(stored), stored_width(width), view(out));
    return nb::make_tuple(t.start, t.stop, t.largest_counter, t.has_whole, t.has_any);
  });
  m.def("encode_summary", [](Int64s lines, size_t first, size_t share, summary::Offsets ends,
                             size_t width, const Array<int64_t>& stored) {
    if (share == 0) throw std::invalid_argument("a file has no buckets");
    const size_t size = lines.size() / summary::kWidth * stored_width(width);
    return summary::encode(view(lines), first, share, ends, width, sized(stored, size));
  });
  m.def("first_difference",
        [](Int64s a, Int64s b) { return summary::first_difference(view(a), sized(b, a.size())); });
}

void bind_chunks(nb::module_& m) {
  m.def("check_records", [](Int64s ids, Int64s usage, Int64s pending, Int64s counters, Int64s whole,
                            int64_t start, int64_t stop, std::array<int64_t, 4> most,
                            bool removals) {
    const chunks::Chunk chunk{view(ids), view(usage), view(pending), view(counters), view(whole)};
    const chunks::Limits limits{{start, stop}, most[0], most[1], most[2], most[3], removals};
    without_gil_if_large(usage.nbytes() + pending.nbytes(), [&] { chunks::check(chunk, limits); });
  });
  m.def("last_versions", [](nb::handle given, int64_t first_bucket, Int64s first_layers,
                            bool keep_removals) {
    const auto arrays = vector_of<std::pair<Array<const int64_t>, Array<const int64_t>>>(given);
    std::vector<chunks::Layer> layers;
    for (const auto& [ids, pending] : arrays) layers.push_back({view(ids), view(pending)});
    auto [rows, pending] = without_gil([&] {
      return chunks::last_versions(layers, first_bucket, view(first_layers), keep_removals);
    });
    return std::pair(owned(std::move(rows)), owned(std::move(pending)));
  });
  m.def("gather_lines", [](const nb::list& arrays, Int64s positions, nb::handle out) {
    if (positions.size() == 0) return;
    std::deque<BufferView> buffers;
    std::vector<Bytes> sources;
    for (const nb::handle array : arrays) sources.push_back(buffers.emplace_back(array).bytes());
    const auto target = buffers.emplace_back(out, PyBUF_WRITABLE).bytes();
    without_gil_if_large(target.size(), [&] {
      chunks::gather(sources, target.size() / positions.size(), view(positions), target.data());
    });
  });
}

}  // namespace

void bind_records(nb::module_& m) {
  bind_summaries(m);
  bind_chunks(m);
  bind_shard_file(m);
}

}  // namespace zch::python
