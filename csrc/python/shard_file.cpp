// A shard's file: its layout, and the filling of its tensors.
#include <nanobind/stl/tuple.h>

#include <algorithm>

#include "host/file_layout.hpp"
#include "python/buffer.hpp"

namespace zch::python {

namespace {

// Appends to a file's tensors, in any order. Small pieces wait, and neighbours among them go in one
// write, so that a file of many small tensors takes few.
class TensorWriter {
 public:
  TensorWriter(const Array<const int64_t>& starts, const Array<const int64_t>& stops,
               size_t most_waiting, nb::object write)
      : ends_(starts.data(), starts.data() + starts.size()),
        stops_(sized(stops, starts.size()), stops.data() + stops.size()),
        most_waiting_(most_waiting),
        write_(std::move(write)) {}

  // Lines `start` to `stop` of views with `lines` each, to the table's tensors from `first` on.
  // False if they do not fit.
  bool append(size_t table, size_t first, const nb::list& views, size_t lines, size_t start,
              size_t stop) {
    if (start > stop || stop > lines || lines == 0) throw std::invalid_argument("no such lines");
    size_t tensor = table * file_layout::kTensors + first;
    for (const nb::handle view : views) {
      const BufferView buffer(view);
      const size_t width = buffer.bytes().size() / lines, size = (stop - start) * width;
      const int64_t offset = ends_.at(tensor);
      if (size > static_cast<size_t>(stops_[tensor] - offset)) return false;
      ends_[tensor++] += static_cast<int64_t>(size);
      if (size >= kDirectBytes) {
        write_(view[nb::slice(start * width, stop * width)], offset);
      } else if (size > 0) {
        keep(buffer.bytes().subspan(start * width, size), offset);
      }
    }
    return true;
  }

  void flush() {
    std::ranges::sort(pieces_, {}, &Piece::offset);
    std::vector<std::byte> joined;
    for (auto piece = pieces_.begin(); piece != pieces_.end(); joined.clear()) {
      const int64_t offset = piece->offset;
      for (; piece != pieces_.end() && piece->offset == offset + std::ssize(joined); ++piece) {
        joined.insert(joined.end(), &waiting_[piece->at], &waiting_[piece->at] + piece->size);
      }
      write_(nb::bytes(joined.data(), joined.size()), offset);
    }
    pieces_.clear();
    waiting_.clear();
  }

  // The first table with a tensor that is not full, or -1.
  int64_t first_short() const {
    const auto end = std::ranges::mismatch(ends_, stops_).in1;
    return end == ends_.end() ? -1 : (end - ends_.begin()) / int64_t{file_layout::kTensors};
  }

 private:
  static constexpr size_t kDirectBytes = 1 << 15;
  struct Piece {
    int64_t offset;
    size_t at, size;  // In `waiting_`.
  };

  void keep(Bytes data, int64_t offset) {
    if (waiting_.size() + pieces_.size() * sizeof(Piece) + data.size() > most_waiting_) flush();
    pieces_.push_back({offset, waiting_.size(), data.size()});
    waiting_.insert(waiting_.end(), data.begin(), data.end());
  }

  std::vector<int64_t> ends_, stops_;
  size_t most_waiting_;
  nb::object write_;
  std::vector<Piece> pieces_;
  std::vector<std::byte> waiting_;
};

using TableLine = std::tuple<std::string_view, int64_t, int64_t, int64_t, int64_t, bool>;

nb::tuple lay_out(std::string_view metadata, nb::handle lines, int64_t buckets,
                  int64_t summary_width) {
  std::vector<file_layout::Table> tables;
  for (const auto& [key, rows, pending, dim, state_dim, is_bfloat16] :
       vector_of<TableLine>(lines)) {
    tables.push_back({key, rows, pending, dim, state_dim, is_bfloat16});
  }
  file_layout::Layout made = file_layout::lay_out(metadata, tables, buckets, summary_width);
  return nb::make_tuple(nb::bytes(made.header.data(), made.header.size()),
                        owned(std::move(made.starts)), owned(std::move(made.stops)),
                        made.head_bytes, made.file_bytes);
}

}  // namespace

void bind_shard_file(nb::module_& m) {
  m.def("lay_out", lay_out);
  nb::class_<TensorWriter>(m, "TensorWriter")
      .def(nb::init<const Array<const int64_t>&, const Array<const int64_t>&, size_t, nb::object>())
      .def("append", &TensorWriter::append)
      .def("flush", &TensorWriter::flush)
      .def("first_short", &TensorWriter::first_short);
}

}  // namespace zch::python
