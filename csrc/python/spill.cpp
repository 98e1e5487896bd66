// Rows beyond the engine's device: in a file, or beside a GPU in pinned memory.
#include <nanobind/stl/pair.h>

#include "host/frame_owners.hpp"
#include "python/bindings.hpp"

namespace zch::python {
namespace {

void set_spill_error(nb::type_object type) {
  const auto translate = [](const std::exception_ptr& error, void* raised) {
    try {
      std::rethrow_exception(error);
    } catch (const SpillError& failure) {
      PyErr_SetString(static_cast<PyObject*>(raised), failure.what());
    }
  };
  nb::register_exception_translator(translate, type.release().ptr());
}

// Nothing but the disk, for the benchmark. `buffer` has an equal part for each offset.
int run_queue(DiskQueue& queue, int descriptor, const Array<const int64_t>& offsets,
              const Array<uint8_t>& buffer, bool writes) {
  std::vector<DiskQueue::Request> requests;
  const size_t bytes = buffer.size() / std::max<size_t>(1, offsets.size());
  auto* data = reinterpret_cast<std::byte*>(buffer.data());
  for (const std::uint64_t offset : view(offsets)) {
    requests.push_back({offset, std::exchange(data, data + bytes), bytes});
  }
  return without_gil([&] { return queue.run(descriptor, requests, writes); });
}

}  // namespace

void bind_spill(nb::module_& m) {
  m.def("set_spill_error", set_spill_error);
  m.def("claim_buckets", claim_buckets);
  m.def("spilled_size", SpillFile::size_of);
  nb::class_<DiskQueue>(m, "DiskQueue").def(nb::init<>()).def("run", run_queue);
  nb::class_<SpillCache::Figures>(m, "CacheFigures")
      .def_ro("cached_bytes", &SpillCache::Figures::cached_bytes)
      .def_ro("spilled_bytes", &SpillCache::Figures::spilled_bytes)
      .def_ro("hits", &SpillCache::Figures::hits)
      .def_ro("misses", &SpillCache::Figures::misses);
  nb::class_<SharedSpillCache>(m, "SpillCache")
      .def("__init__",
           [](SharedSpillCache* self, int descriptor, std::string_view directory, size_t limit) {
             new (self) SharedSpillCache{
                 std::make_shared<SpillCache>(descriptor, std::string(directory), limit)};
           })
      .def(
          "close", [](SharedSpillCache& self) { self.cache->close(); }, kNoGil)
      .def(
          "reserve_file", [](SharedSpillCache& self) { self.cache->reserve_file(); }, kNoGil)
      .def("lend", [](SharedSpillCache& self, size_t bytes) { self.cache->lend(bytes); })
      .def("used_bytes", [](SharedSpillCache& self) { return self.cache->used_bytes(); }, kNoGil);
  nb::class_<FrameOwners>(m, "FrameOwners")
      .def(nb::init<>())
      .def("resize", &FrameOwners::resize)
      .def("uses",
           [](const FrameOwners& self, size_t table) {
             return std::pair(self.uses(table).hits, self.uses(table).misses);
           })
      .def(
          "admit",
          [](FrameOwners& self, const StepPlan& plan, const Array<uint8_t>& takes) {
            self.admit(plan, sized(takes, plan.slots.size()));
          },
          kNoGil);
}

}  // namespace zch::python
