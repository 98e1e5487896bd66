#include "python/bindings.hpp"

#include "host/batch.hpp"
#include "host/bfloat16.hpp"
#include "host/reduce.hpp"
#include "host/rows.hpp"
#include "host/table_index.hpp"
#include "host/threads.hpp"

using namespace zch;
using namespace zch::python;

namespace {

size_t segments(Indices starts) {
  if (starts.size() == 0) throw std::invalid_argument("offsets are empty");
  return starts.size() - 1;
}

ConstRows rows_of(const Matrix& rows) { return {rows.data(), rows.shape(0), rows.shape(1)}; }

using Weights = const std::optional<Array<const float>>&;

Segments segments_of(const Matrix& rows, Indices index, Indices starts, Weights weights) {
  return {rows_of(rows), view(index), view(starts), sized(weights, index.size())};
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

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Stores held by daemon threads at exit are no fault.
  bind_runtime(m);
  bind_batches(m);
  bind_floats(m);
  bind_rows(m);
  bind_table_index(m);
  bind_records(m);
}
