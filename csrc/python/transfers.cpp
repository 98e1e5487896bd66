#include "host/engine.hpp"
#include "host/merge.hpp"
#include "host/transfer.hpp"
#include "python/buffer.hpp"

namespace zch::python {
namespace {

// A copy, as the bytes may have any alignment, and may be in a region that another process writes.
template <class T>
Buffer<T> items_of(const char* what, nb::handle array) {
  const BufferView view(array);
  if (view.bytes().size() % sizeof(T) != 0) {
    throw std::invalid_argument(std::string(what) + " must be whole items of " +
                                std::to_string(sizeof(T)) + " bytes");
  }
  Buffer<T> items(view.bytes().size() / sizeof(T));
  std::ranges::copy(view.bytes(), reinterpret_cast<std::byte*>(items.data()));
  return items;
}

template <class Range>
nb::bytes bytes_of(const Range& items) {
  return nb::bytes(items.data(), items.size() * sizeof(*items.data()));
}

void bind_wire_share(nb::module_& m) {
  m.def("read_share", [](nb::handle tables, nb::handle dims, nb::handle sizes, nb::handle ids) {
    return Share(items_of<TableNumber>("tables", tables), items_of<int32_t>("dims", dims),
                 items_of<int32_t>("sizes", sizes), items_of<Id>("ids", ids));
  });
  m.def("write_tables", [](const Share& share) {
    std::vector<uint32_t> sizes(share.tables.size());
    for (size_t t = 0; t < sizes.size(); ++t) sizes[t] = share.layout.rows(t);
    return nb::make_tuple(bytes_of(share.tables), bytes_of(share.layout.dims), bytes_of(sizes));
  });
}

// A reader of any `zch.core.rows.Rows`. It reads the core's own kinds where they are.
class BoundReader {
 public:
  BoundReader(nb::handle rows, const Share& share, bool as_bfloat16)
      : as_bfloat16_(as_bfloat16), reader_(share.layout, source_of(rows, share)) {}

  size_t floats_left() const { return reader_.floats_left(); }
  size_t fitting(size_t most) const { return reader_.fitting(most); }

  void read(std::span<std::byte> out, bool shared) {
    if (found_) found_->checked();
    without_gil([&] { reader_.read(out, as_bfloat16_, shared); });
  }

 private:
  RowReader::Source source_of(nb::handle rows, const Share& share) {
    if (const FoundRows* found;
        nb::try_cast(rows, found) && found && found->layout == &share.layout) {
      return (found_ = found)->checked();
    }
    if (const PartOfSums* part; nb::try_cast(rows, part) && part && &part->share() == &share) {
      return part->sums->of_rank(part->rank);
    }
    return (flat_ = flat_of(rows, share.layout.floats())).data();
  }

  bool as_bfloat16_;
  const FoundRows* found_ = nullptr;
  Array<const float> flat_;
  RowReader reader_;  // Last, as making it sets the others.
};

// gRPC takes only `bytes`, and Python has no way to fill one in place.
nb::object read_between(BoundReader& self, const nb::bytes& before, size_t size,
                        const nb::bytes& after) {
  if (size > 4 * self.floats_left()) throw std::invalid_argument("too few rows are left");
  PyObject* made = PyBytes_FromStringAndSize(nullptr, before.size() + size + after.size());
  if (!made) {
    PyErr_Clear();
    throw std::bad_alloc();
  }
  const nb::object message = nb::steal(made);
  char* rows = std::copy_n(before.c_str(), before.size(), PyBytes_AS_STRING(made));
  std::copy_n(after.c_str(), after.size(), rows + size);
  self.read(std::as_writable_bytes(std::span(rows, size)), false);
  return message;
}

void bind_rows_in_transit(nb::module_& m) {
  nb::class_<BoundReader>(m, "RowReader")
      .def(nb::init<nb::handle, const Share&, bool>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def_prop_ro("floats_left", &BoundReader::floats_left)
      .def("fitting", &BoundReader::fitting)
      .def("read_into",
           [](BoundReader& self, nb::handle out) {
             self.read(BufferView(out, PyBUF_WRITABLE).bytes(), true);
           })
      .def("read_between", read_between);
  nb::class_<RowCollector>(m, "RowCollector")
      .def(nb::init<size_t, bool>())
      .def("add",
           [](RowCollector& self, nb::handle piece) {
             const BufferView view(piece);
             without_gil([&] { self.add(view.bytes()); });
           })
      .def_prop_ro("floats_left", &RowCollector::floats_left)
      .def_prop_ro("are_finite", &RowCollector::are_finite)
      .def("flat", [](const RowCollector& self) { return view_of(self.rows()); }, kViewsSelf);
}

struct BoundMerger : UpdateMerger {
  BoundMerger() = default;
  BoundMerger(const BoundMerger&) = delete;

  std::vector<Array<const float>> gradients;  // Kept alive.
};

void bind_merger(nb::module_& m) {
  using Doubles = const Array<const double>&;
  nb::class_<BoundMerger>(m, "UpdateMerger")
      .def(nb::init<>())
      .def("add",
           [](BoundMerger& self, const Share& share, nb::handle gradients,
              const Array<const uint32_t>& counts, Doubles lr, Doubles momentum) {
             const size_t tables = share.tables.size();
             const float* rows =
                 self.gradients.emplace_back(flat_of(gradients, share.layout.floats())).data();
             const nb::gil_scoped_release released;
             self.add(share, rows, sized(counts, share.ids.size()), sized(lr, tables),
                      sized(momentum, tables));
           })
      .def_prop_ro("disputed", &UpdateMerger::disputed)
      .def("averaged", [](const BoundMerger& self) {
        MergedUpdate merged = without_gil([&] { return self.averaged(); });
        return nb::make_tuple(std::move(merged.share), owned(std::move(merged.gradients)),
                              owned(std::move(merged.counts)), owned(std::move(merged.lr)),
                              owned(std::move(merged.momentum)), merged.overflowed);
      });
}

}  // namespace

void bind_transfers(nb::module_& m) {
  bind_wire_share(m);
  bind_rows_in_transit(m);
  bind_merger(m);
}

}  // namespace zch::python
