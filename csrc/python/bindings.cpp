#include "python/bindings.hpp"

#include "host/bfloat16.hpp"
#include "host/reduce.hpp"
#include "host/threads.hpp"

using namespace zch;
using namespace zch::python;

namespace {

// So that a failed allocation is one of zch's errors, wherever the core was called from.
void set_memory_error(nb::type_object type) {
  const auto translate = [](const std::exception_ptr& error, void* raised) {
    try {
      std::rethrow_exception(error);
    } catch (const std::bad_alloc&) {
      PyErr_SetString(static_cast<PyObject*>(raised),
                      "this process is out of memory; use smaller batches, give the tables a "
                      "capacity, or spread them over more workers");
    }
  };
  nb::register_exception_translator(translate, type.release().ptr());
}

void bind_runtime(nb::module_& m) {
  m.def("set_memory_error", set_memory_error);
  m.def("simd_name", simd_name).def("simd_names", simd_names).def("set_simd", set_simd);
  m.def("thread_count", thread_count).def("set_thread_count", set_thread_count);
  m.def("resident_bytes", resident_bytes);
  m.def("keep_freed_memory", keep_freed_memory);
  m.def("recycled_floats", [](size_t rows, size_t dim) {
    Pages* pages = take_buffer(rows * dim * sizeof(float)).release();
    const nb::capsule owner(pages, [](void* freed) noexcept {
      return_buffer(std::unique_ptr<Pages>(static_cast<Pages*>(freed)));
    });
    return nb::ndarray<nb::numpy, float>(pages->data(), {rows, dim}, owner);
  });
}

void bind_ids(nb::module_& m) {
  m.def("mix", mix);
  m.def(
      "buckets_of",
      [](Ids ids, const Array<int64_t>& out) {
        std::ranges::transform(view(ids), sized(out, ids.size()), bucket_of);
      },
      kNoGil);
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
  m.def("all_finite", [](const Array<const float>& x) { return all_finite(view(x)); }, kNoGil);
  m.def("divide", [](Floats values, float divisor) { divide(view(values), divisor); }, kNoGil);
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Stores held by daemon threads at exit are no fault.
  bind_runtime(m);
  bind_ids(m);
  bind_floats(m);
  bind_batches(m);
  bind_table_index(m);
  bind_engine(m);
  bind_records(m);
  bind_transfers(m);
  bind_mapped_records(m);
  bind_gpu(m);
  bind_spill(m);
}
