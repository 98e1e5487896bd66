// The Python face of the core; zch/_native.pyi documents it. The files here check sizes and release
// the GIL. Callers lock as each class's header says.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <span>
#include <stdexcept>

#include "host/pooling.hpp"
#include "host/spill_cache.hpp"

namespace zch::python {

namespace nb = nanobind;
using std::int32_t, std::int64_t, std::size_t, std::uint32_t, std::uint8_t;

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Ids = const Array<const Id>&;
using Indices = const Array<const int32_t>&;
using Floats = const Array<float>&;
inline constexpr auto kNoGil = nb::call_guard<nb::gil_scoped_release>();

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

template <class T>
nb::ndarray<nb::numpy, T> owned(std::vector<T> values) {
  auto* kept = new std::vector<T>(std::move(values));
  const nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return {kept->data(), {kept->size()}, owner};
}

// Take a list through this, and text as a string_view. For a parameter that is a vector or a
// string, nanobind allocates where it cannot throw, so a failure would abort the process.
template <class T>
std::vector<T> vector_of(nb::handle items) {
  std::vector<T> values;
  values.reserve(nb::len(items));
  for (const nb::handle item : items) values.push_back(nb::cast<T>(item));
  return values;
}

template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

// An array over memory that the method's object owns. Bind it with `kViewsSelf`.
template <class Range>
auto view_of(const Range& values) {
  using T = std::remove_cvref_t<decltype(*values.data())>;
  static const T none{};
  return nb::ndarray<nb::numpy, const T>(values.size() ? values.data() : &none, {values.size()});
}
inline constexpr auto kViewsSelf = nb::rv_policy::reference_internal;

template <class T>
nb::ndarray<nb::numpy, T> owned(Buffer<T> values) {
  auto* kept = new Buffer<T>(std::move(values));
  const nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<Buffer<T>*>(p); });
  return {kept->data(), {kept->size()}, owner};
}

// The floats of any `zch.core.rows.Rows`, through its `flat()`.
inline Array<const float> flat_of(nb::handle rows, size_t size) {
  auto flat = nb::cast<Array<const float>>(rows.attr("flat")());
  sized(flat, size);
  return flat;
}

using Strided = nb::ndarray<const float, nb::device::cpu>;

// Keeps the arrays alive that it has not copied.
struct BoundSums : GradientSums {
  using GradientSums::GradientSums;
  std::vector<Strided> arrays;
};

// One shard's part of a GradientSums.
struct PartOfSums {
  const GradientSums* sums;
  size_t rank;

  const Share& share() const { return sums->batch().shares[rank]; }
};

// The engines of a shard come and go, and all use its one cache.
struct SharedSpillCache {
  std::shared_ptr<SpillCache> cache;
};

void bind_batches(nb::module_& m);
void bind_transfers(nb::module_& m);
void bind_engine(nb::module_& m);
void bind_table_index(nb::module_& m);
void bind_records(nb::module_& m);
void bind_mapped_records(nb::module_& m);
void bind_gpu(nb::module_& m);
void bind_spill(nb::module_& m);

}  // namespace zch::python
