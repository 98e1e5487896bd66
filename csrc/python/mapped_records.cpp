// A checkpoint's records, read where they lie.
#include "host/mapped_records.hpp"

#include <nanobind/stl/tuple.h>

#include <system_error>

#include "python/buffer.hpp"

namespace zch::python {
namespace {

// `checksum` is given a bucket's bytes. `damaged(file, table, bucket)` raises.
struct BoundRecords : MappedRecords {
  BoundRecords(const Schema& schema, nb::object checksum, nb::object damaged)
      : MappedRecords(schema), checksum(std::move(checksum)), damaged(std::move(damaged)) {}

  // The GIL is what keeps two of these apart.
  template <class Work>
  auto verifying(const Work& work) {
    try {
      return work([this](Bytes bytes) {
        char* data = const_cast<char*>(reinterpret_cast<const char*>(bytes.data()));
        const auto view = nb::steal(PyMemoryView_FromMemory(data, bytes.size(), PyBUF_READ));
        if (!view.is_valid()) throw nb::python_error();
        return nb::cast<std::uint64_t>(checksum(view));
      });
    } catch (const Damage& damage) {
      damaged(damage.file, damage.table, damage.bucket);
      throw std::logic_error("the damage was not reported");
    }
  }

  nb::object checksum, damaged;
};

using TableLine = std::tuple<TableNumber, int64_t, int64_t, size_t, size_t, size_t, size_t>;

void add_file(BoundRecords& self, int descriptor, size_t bytes, size_t layer, uint32_t first_bucket,
              uint32_t buckets, nb::handle lines) {
  std::vector<MappedRecords::TableInfo> tables;
  for (const TableLine& line : vector_of<TableLine>(lines)) {
    const auto [number, rows, pending_lines, summary, ids, pending, weights] = line;
    tables.push_back({number, rows, pending_lines, summary, ids, pending, weights});
  }
  try {
    self.add_file({descriptor, bytes, layer, first_bucket, buckets}, tables);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
}

nb::list lookup(BoundRecords& self, const Array<const TableNumber>& tables, nb::handle given,
                bool zero_missing) {
  const auto ids = vector_of<Array<const Id>>(given);
  const TableNumber* numbers = sized(tables, ids.size());
  std::vector<Buffer<float>> rows;
  std::vector<MappedRecords::Query> queries;
  for (size_t t = 0; t < ids.size(); ++t) {
    float* out = rows.emplace_back(ids[t].size() * self.dim(numbers[t])).data();
    queries.push_back({numbers[t], view(ids[t]), out, nullptr});
    self.verifying([&](const auto& checksum) { self.verify(queries.back(), checksum); });
  }
  without_gil([&] { self.read(queries, zero_missing); });
  nb::list arrays;
  for (Buffer<float>& buffer : rows) arrays.append(owned(std::move(buffer)));
  return arrays;
}

void contains(BoundRecords& self, TableNumber table, Ids ids, const Array<bool>& out) {
  const MappedRecords::Query query{table, view(ids), nullptr, sized(out, ids.size())};
  self.verifying([&](const auto& checksum) { self.verify(query, checksum); });
  without_gil([&] { self.read({&query, 1}, true); });
}

auto candidates(BoundRecords& self, TableNumber table, uint32_t first, uint32_t stop) {
  return owned(self.verifying(
      [&](const auto& checksum) { return self.candidates(table, first, stop, checksum); }));
}

}  // namespace

void bind_mapped_records(nb::module_& m) {
  nb::class_<BoundRecords>(m, "MappedRecords")
      .def(nb::init<const Schema&, nb::object, nb::object>(), nb::keep_alive<1, 2>())
      .def("add_file", add_file)
      .def("lookup", lookup)
      .def("contains", contains)
      .def("candidates", candidates);
}

}  // namespace zch::python
