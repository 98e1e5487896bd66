// What the host works out for the kernels of csrc/cuda/, as the structs that those read.
#include "common/extents.hpp"
#include "host/float_mode.hpp"
#include "host/shard_index.hpp"
#include "python/bindings.hpp"

namespace zch::python {
namespace {

using Doubles = const Array<const double>&;

template <class T>
auto bytes_of(const std::vector<T>& structs) {
  const auto* first = reinterpret_cast<const uint8_t*>(structs.data());
  return owned(std::vector<uint8_t>(first, first + structs.size() * sizeof(T)));
}

// The array exists before the changes leave the index, so no failed allocation loses any.
std::span<SlotChange> room_in(const Array<int64_t>& out) {
  return {reinterpret_cast<SlotChange*>(out.data()), out.nbytes() / sizeof(SlotChange)};
}

auto extent_ends() {
  std::vector<int64_t> ends{int64_t(extent_capacity(1))};
  while (ends.back() <= INT32_MAX) ends.push_back(extent_capacity(ends.back() + 1));
  return owned(std::move(ends));
}

auto initializers(const ShardIndex& index, const Share& share) {
  std::vector<Initializer> found;
  for (const TableNumber table : share.tables) found.push_back(index.spec_of(table).initializer);
  return bytes_of(found);
}

auto row_updates(const ShardIndex& index, const Share& share, Doubles lr, Doubles momentum,
                 std::uint64_t step) {
  const size_t tables = share.tables.size();
  const double *rates = sized(lr, tables), *momenta = sized(momentum, tables);
  const IeeeFloatMode mode;
  std::vector<RowUpdate> updates;
  for (size_t t = 0; t < tables; ++t) {
    updates.push_back(index.spec_of(share.tables[t]).update(rates[t], momenta[t], step));
  }
  return bytes_of(updates);
}

auto slot_ends(const ShardIndex& index, const Array<const int64_t>& ordinals) {
  std::vector<int64_t> ends;
  for (const size_t ordinal : view(ordinals)) {
    if (ordinal >= index.open_tables().size()) throw std::out_of_range("ordinal");
    ends.push_back(index.open_tables()[ordinal]->index.live().slot_end());
  }
  return owned(std::move(ends));
}

}  // namespace

// A lone TableIndex counts as a shard with one table.
void bind_gpu(nb::module_& m) {
  m.attr("SLOT_ID_BYTES") = kSlotIdBytes;
  m.attr("CELLS_PER_SLOT") = kCellsPerSlot;
  m.attr("MAP_BYTES_PER_SLOT") = kMapBytesPerSlot;
  m.def("extent_ends", extent_ends);
  m.def("initializers", initializers);
  m.def("row_updates", row_updates);
  m.def("slot_ends", slot_ends);
  m.def("slot_ends", [](const TableIndex& index, nb::handle) {
    return owned(std::vector<int64_t>{int64_t(index.live().slot_end())});
  });
  m.def("changed_slots", [](const ShardIndex& index) { return index.changed_slots(); });
  m.def("changed_slots", [](const TableIndex& index) { return index.changed_slots(); });
  m.def(
      "take_changed_slots",
      [](ShardIndex& index, const Array<int64_t>& out) {
        return index.take_changed_slots(room_in(out));
      },
      kNoGil);
  m.def(
      "take_changed_slots",
      [](TableIndex& index, const Array<int64_t>& out) {
        return index.take_changed_slots(0, room_in(out));
      },
      kNoGil);
}

}  // namespace zch::python
