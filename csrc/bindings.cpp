// The Python face of the core; zch/_native.pyi documents it. This file checks sizes and releases
// the GIL. Callers allocate the outputs, and lock as each class's header says.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <limits>
#include <stdexcept>

#include "batch.hpp"
#include "bfloat16.hpp"
#include "reduce.hpp"
#include "rows.hpp"
#include "table_index.hpp"
#include "threads.hpp"

namespace nb = nanobind;
using namespace zch;
using std::int32_t, std::int64_t, std::size_t, std::uint32_t, std::uint8_t;

namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Matrix = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Ids = const Array<const Id>&;
using Indices = const Array<const int32_t>&;
using Floats = const Array<float>&;
constexpr auto kNoGil = nb::call_guard<nb::gil_scoped_release>();

template <class T>
std::span<T> view(const Array<T>& array) {
  return {array.data(), array.size()};
}

template <class T>
T* sized(const Array<T>& array, size_t size) {
  if (array.size() != size) throw std::invalid_argument("an array has the wrong size");
  return array.data();
}

template <class T>
T* sized(const std::optional<Array<T>>& array, size_t size) {
  return array ? sized(*array, size) : nullptr;
}

size_t segments(Indices starts) {
  if (starts.size() == 0) throw std::invalid_argument("offsets are empty");
  return starts.size() - 1;
}

ConstRows rows_of(const Matrix& rows) { return {rows.data(), rows.shape(0), rows.shape(1)}; }

using Weights = const std::optional<Array<const float>>&;

Segments segments_of(const Matrix& rows, Indices index, Indices starts, Weights weights) {
  return {rows_of(rows), view(index), view(starts), sized(weights, index.size())};
}

// `usage` has a line of (count, last step, last clock) per ID.
std::vector<Record> records_of(Ids ids, const Array<const int64_t>& usage, int64_t least_count) {
  const int64_t* line = sized(usage, 3 * ids.size());
  std::vector<Record> records;
  records.reserve(ids.size());
  for (Id id : view(ids)) {
    if (line[0] < least_count || line[0] > std::numeric_limits<uint32_t>::max() || line[1] < 0 ||
        line[2] < 0) {
      throw std::invalid_argument("a count, step or clock is out of range");
    }
    records.push_back({id, line[1], line[2], static_cast<uint32_t>(line[0])});
    line += 3;
  }
  return records;
}

template <class T>
nb::ndarray<nb::numpy, T> owned(std::vector<T> values) {
  auto* kept = new std::vector<T>(std::move(values));
  const nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return {kept->data(), {kept->size()}, owner};
}

template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

const RecordSet& set_of(const TableIndex& index, bool pending) {
  return pending ? index.pending() : index.live();
}

void bind_runtime(nb::module_& m) {
  m.def("simd_name", simd_name).def("simd_names", simd_names).def("set_simd", set_simd);
  m.def("thread_count", thread_count).def("set_thread_count", set_thread_count);
  m.def("keep_freed_memory", keep_freed_memory);
  m.def("recycled_floats", [](size_t rows, size_t dim) {
    Pages* pages = take_buffer(rows * dim * sizeof(float)).release();
    const nb::capsule owner(pages, [](void* freed) noexcept {
      return_buffer(std::unique_ptr<Pages>(static_cast<Pages*>(freed)));
    });
    return nb::ndarray<nb::numpy, float>(pages->data(), {rows, dim}, owner);
  });
}

void bind_batches(nb::module_& m) {
  m.def("mix", mix);
  m.def(
      "buckets_of",
      [](Ids ids, const Array<int64_t>& out) {
        std::ranges::transform(view(ids), sized(out, ids.size()), bucket_of);
      },
      kNoGil);
  m.def(
      "deduplicate",
      [](Ids ids, const Array<Id>& distinct, const Array<uint32_t>& counts,
         const Array<int32_t>& inverse, const Array<int32_t>& positions,
         const Array<int32_t>& starts, const Array<int32_t>& bucket_starts) {
        const size_t n = ids.size();
        return deduplicate(view(ids), {sized(distinct, n), sized(counts, n), sized(inverse, n),
                                       sized(positions, n), sized(starts, n + 1),
                                       sized(bucket_starts, kBuckets + 1)});
      },
      kNoGil);
  m.def("same_ids", [](Ids a, Ids b) { return std::ranges::equal(view(a), view(b)); });
}

void bind_floats(nb::module_& m) {
  m.def(
      "to_bfloat16",
      [](const Array<const float>& x, const Array<std::uint16_t>& out) {
        to_bfloat16(view(x), sized(out, x.size()));
      },
      kNoGil);
  m.def(
      "from_bfloat16",
      [](const Array<const std::uint16_t>& x, Floats out) {
        from_bfloat16(view(x), sized(out, x.size()));
      },
      kNoGil);
  m.def("all_moderate", [](const Array<const float>& x) { return all_moderate(view(x)); }, kNoGil);
  m.def("all_finite", [](const Array<const float>& x) { return all_finite(view(x)); }, kNoGil);
  m.def("divide", [](Floats values, float divisor) { divide(view(values), divisor); }, kNoGil);
  m.def(
      "gather_rows",
      [](const Matrix& rows, Indices index, Floats out) {
        gather_rows(rows_of(rows), view(index), sized(out, index.size() * rows.shape(1)));
      },
      kNoGil);
  m.def(
      "sum_segments",
      [](const Matrix& rows, Indices index, Indices starts, Weights weights, Floats out) {
        return sum_segments(segments_of(rows, index, starts, weights),
                            sized(out, segments(starts) * rows.shape(1)));
      },
      kNoGil);
  m.def(
      "sum_squares",
      [](const Matrix& rows, Indices index, Indices starts, const Array<double>& out) {
        sum_squares(rows_of(rows), view(index), view(starts), sized(out, segments(starts)));
      },
      kNoGil);
}

void bind_rows(nb::module_& m) {
  nb::enum_<Distribution>(m, "Distribution")
      .value("zeros", Distribution::kZeros)
      .value("uniform", Distribution::kUniform)
      .value("normal", Distribution::kNormal);
  nb::enum_<Rule>(m, "Rule")
      .value("sgd", Rule::kSgd)
      .value("momentum", Rule::kMomentum)
      .value("adagrad", Rule::kAdagrad)
      .value("rowwise_adagrad", Rule::kRowwiseAdagrad)
      .value("adam", Rule::kAdam)
      .value("adamw", Rule::kAdamW);
  m.def("state_width", state_width);
  nb::class_<Initializer>(m, "Initializer")
      .def(nb::init<Distribution, std::uint64_t, double, double>());
  nb::class_<Hyperparameters>(m, "Hyperparameters")
      .def(nb::init<double, double, double, double, double, std::uint64_t>());
  nb::class_<Rows>(m, "Rows")
      .def(nb::init<size_t, Rule, const Initializer&>())
      .def("reserve", &Rows::reserve, kNoGil)
      .def(
          "read",
          [](const Rows& rows, Ids ids, Indices slots, bool zero_missing, Floats out) {
            const size_t n = ids.size();
            rows.read(view(ids), {sized(slots, n), n}, zero_missing, sized(out, n * rows.dim()));
          },
          kNoGil)
      .def(
          "read_bags",
          [](const Rows& rows, Ids ids, Indices slots, Indices inverse, Indices starts,
             bool zero_missing, Floats out) {
            const size_t n = ids.size();
            rows.read_bags(view(ids), {sized(slots, n), n}, view(inverse), view(starts),
                           zero_missing, sized(out, segments(starts) * rows.dim()));
          },
          kNoGil)
      .def(
          "apply",
          [](Rows& rows, Ids ids, Indices slots, const Array<const uint8_t>& fresh,
             const Array<const float>& gradients, const Hyperparameters& h) {
            const size_t n = ids.size();
            rows.apply(view(ids), {sized(slots, n), n}, sized(fresh, n),
                       sized(gradients, n * rows.dim()), h);
          },
          kNoGil)
      .def(
          "apply_sums",
          [](Rows& rows, Ids ids, Indices slots, const Array<const uint8_t>& fresh,
             const Matrix& terms, Indices index, Indices starts, Weights weights,
             const Hyperparameters& h) {
            const size_t n = ids.size();
            rows.apply(view(ids), {sized(slots, n), n}, sized(fresh, n),
                       segments_of(terms, index, starts, weights), h);
          },
          kNoGil)
      .def(
          "copy_out",
          [](const Rows& rows, Indices slots, Floats weights,
             const std::optional<Array<float>>& state) {
            rows.copy_out(view(slots), sized(weights, slots.size() * rows.dim()),
                          sized(state, slots.size() * rows.state_dim()));
          },
          kNoGil)
      .def(
          "copy_in",
          [](Rows& rows, Indices slots, const Array<const float>& weights,
             const std::optional<Array<const float>>& state) {
            rows.copy_in(view(slots), sized(weights, slots.size() * rows.dim()),
                         sized(state, slots.size() * rows.state_dim()));
          },
          kNoGil);
}

void bind_steps(nb::class_<TableIndex>& index) {
  index
      .def(
          "find",
          [](const TableIndex& self, bool pending, Ids ids, const Array<Slot>& out) {
            set_of(self, pending).find(view(ids), sized(out, ids.size()));
          },
          kNoGil)
      .def(
          "find_aligned",
          [](const TableIndex& self, Ids ids, const Array<int64_t>& out) {
            return self.live().find_aligned(view(ids), sized(out, ids.size()));
          },
          kNoGil)
      .def(
          "plan",
          [](const TableIndex& self, Ids ids, int64_t step, int64_t clock, bool forced,
             const std::optional<Array<const Slot>>& found) {
            return self.plan(view(ids), step, clock, forced, sized(found, ids.size()));
          },
          kNoGil)
      .def("generation", &TableIndex::generation)
      .def("reserve", &TableIndex::reserve, kNoGil)
      .def(
          "commit",
          [](TableIndex& self, const Plan& plan, const std::optional<Array<const uint32_t>>& counts,
             const Array<Slot>& slots, const Array<uint8_t>& outcomes) {
            const size_t n = plan.slots.size();
            self.commit(plan, sized(counts, n), sized(slots, n), sized(outcomes, n));
          },
          kNoGil)
      .def("expire", &TableIndex::expire, kNoGil)
      .def(
          "remove",
          [](TableIndex& self, Ids ids, std::optional<int64_t> step) {
            self.remove(view(ids), step);
          },
          kNoGil);
}

void bind_changes(nb::class_<TableIndex>& index) {
  index
      .def("touched_after",
           [](const TableIndex& self, bool pending, const Array<const int64_t>& steps) {
             const RecordSet& records = set_of(self, pending);
             return owned(without_gil([&] { return records.touched_after(view(steps)); }));
           })
      .def("removed_since",
           [](const TableIndex& self, uint32_t first, uint32_t last, int64_t step) {
             return owned(without_gil([&] { return self.removed_since(first, last, step); }));
           })
      .def("tracks_since",
           [](const TableIndex& self, int64_t step, const Array<bool>& out) {
             bool* tracked = sized(out, self.live().buckets());
             for (uint32_t b = 0; b < out.size(); ++b)
               tracked[b] = self.removals().reaches(b, step);
           })
      .def("watch", &TableIndex::watch)
      .def("take_displaced", [](TableIndex& self, bool pending) {
        std::vector<int64_t> lines;
        for (const auto& [record, slot] : self.take_displaced(pending)) {
          lines.insert(lines.end(),
                       {record.id, record.count, record.last_step, record.last_clock, slot});
        }
        return owned(std::move(lines));
      });
}

void bind_records(nb::class_<TableIndex>& index) {
  index
      .def("size",
           [](const TableIndex& self, bool pending) { return set_of(self, pending).size(); })
      .def("slot_end", [](const TableIndex& self) { return self.live().slot_end(); })
      .def("bytes", &TableIndex::bytes)
      .def("rejected", &TableIndex::rejected)
      .def(
          "counters",
          [](TableIndex& self) {
            return nb::ndarray<nb::numpy, int64_t>(self.counters().data(),
                                                   {self.counters().size(), 3});
          },
          nb::rv_policy::reference_internal)
      .def("bucket_sizes",
           [](const TableIndex& self, bool pending, const Array<int64_t>& out) {
             const RecordSet& records = set_of(self, pending);
             int64_t* sizes = sized(out, records.buckets());
             for (uint32_t b = 0; b < records.buckets(); ++b) sizes[b] = records.size(b);
           })
      .def(
          "sorted_slots",
          [](const TableIndex& self, bool pending, uint32_t first, uint32_t last,
             const Array<Slot>& out) {
            const auto slots = set_of(self, pending).sorted_slots(first, last);
            std::ranges::copy(slots, sized(out, slots.size()));
          },
          kNoGil)
      .def(
          "read",
          [](const TableIndex& self, bool pending, Indices slots, const Array<Id>& ids,
             const Array<int64_t>& usage) {
            const RecordSet& records = set_of(self, pending);
            Id* id = sized(ids, slots.size());
            int64_t* line = sized(usage, 3 * slots.size());
            for (Slot slot : view(slots)) {
              if (static_cast<size_t>(slot) >= records.slot_end()) throw std::out_of_range("slot");
              const Record record = records[slot];
              *id++ = record.id;
              *line++ = record.count, *line++ = record.last_step, *line++ = record.last_clock;
            }
          },
          kNoGil)
      .def(
          "load",
          [](TableIndex& self, bool pending, Ids ids, const Array<const int64_t>& usage,
             const Array<Slot>& slots) {
            self.load(records_of(ids, usage, 1), pending, sized(slots, ids.size()));
          },
          kNoGil)
      .def(
          "load_aligned",
          [](TableIndex& self, Ids ids, const Array<const int64_t>& usage) {
            self.load_aligned(records_of(ids, usage, 0));
          },
          kNoGil)
      .def("trim", &TableIndex::trim, kNoGil);
}

void bind_index(nb::module_& m) {
  nb::enum_<Eviction>(m, "Eviction")
      .value("none", Eviction::kNone)
      .value("lru", Eviction::kLru)
      .value("lfu", Eviction::kLfu);
  nb::class_<Policy>(m, "Policy")
      .def(nb::init<std::optional<size_t>, Eviction, std::optional<int64_t>, uint32_t, bool>());
  nb::class_<Plan>(m, "Plan")
      .def_ro("slot_end", &Plan::slot_end)
      .def_ro("pending_slot_end", &Plan::pending_slot_end)
      .def_ro("clock_bytes", &Plan::clock_bytes)
      .def_ro("overflow", &Plan::overflow);
  nb::class_<TableIndex> index(m, "TableIndex");
  index.def(nb::init<uint32_t, uint32_t, const Policy&>());
  bind_steps(index);
  bind_records(index);
  bind_changes(index);
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Stores held by daemon threads at exit are no fault.
  bind_runtime(m);
  bind_batches(m);
  bind_floats(m);
  bind_rows(m);
  bind_index(m);
}
