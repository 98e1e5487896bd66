#include "host/table_index.hpp"

#include <limits>

#include "python/bindings.hpp"

namespace zch::python {
namespace {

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

const RecordSet& set_of(const TableIndex& index, bool pending) {
  return pending ? index.pending() : index.live();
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
          [](TableIndex& self, Plan& plan, const std::optional<Array<const uint32_t>>& counts,
             const Array<Slot>& slots, const Array<uint8_t>& outcomes) {
            const size_t n = plan.slots.size();
            self.commit(plan, sized(counts, n), sized(slots, n), sized(outcomes, n));
          },
          kNoGil)
      .def("next_expiry", &TableIndex::next_expiry)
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
      .def(
          "count_touched_after",
          [](const TableIndex& self, bool pending, const Array<const int64_t>& steps,
             const Array<int64_t>& out) {
            const RecordSet& records = set_of(self, pending);
            records.count_touched_after(view(steps), sized(out, records.buckets()));
          },
          kNoGil)
      .def("last_changes",
           [](const TableIndex& self, bool pending, Indices slots) {
             const RecordSet& records = set_of(self, pending);
             std::vector<int64_t> steps;
             steps.reserve(slots.size());
             for (const Slot slot : view(slots)) {
               if (static_cast<size_t>(slot) >= records.slot_end()) throw std::out_of_range("slot");
               steps.push_back(records.last_change(slot));
             }
             return owned(std::move(steps));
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
      .def("list_changed_slots", &TableIndex::list_changed_slots)
      .def("watch", &TableIndex::watch)
      .def("take_displaced", [](TableIndex& self, bool pending) {
        const std::vector<Displaced> displaced = self.take_displaced(pending);
        std::vector<int64_t> lines;
        lines.reserve(6 * displaced.size());
        for (const auto& [record, slot, last_change] : displaced) {
          lines.insert(lines.end(), {record.id, record.count, record.last_step, record.last_clock,
                                     slot, last_change});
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
      .def("growth_bound", &TableIndex::growth_bound)
      .def("rejected", &TableIndex::rejected)
      .def("counters",
           [](const TableIndex& self) {
             std::vector<int64_t> lines;
             for (const auto& line : self.counters_if_any())
               lines.insert(lines.end(), line.begin(), line.end());
             return owned(std::move(lines));
           })
      .def("set_counters",
           [](TableIndex& self, const Array<const int64_t>& lines) {
             const auto counters = self.counters();
             for (const int64_t* line = lines.data(); line + 4 <= lines.data() + lines.size();
                  line += 4) {
               if (size_t(line[0]) >= counters.size())
                 throw std::invalid_argument("not this shard's bucket");
               counters[line[0]] = {line[1], line[2], line[3]};
             }
           })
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

void bind_compaction(nb::class_<TableIndex>& index) {
  index.def("compact", &TableIndex::compact, kNoGil);
  index.def("for_moves", [](const TableIndex& self, size_t most, const nb::callable& move) {
    std::vector<Slot> from, to;
    const auto flush = [&] { move(owned(std::exchange(from, {})), owned(std::exchange(to, {}))); };
    self.live().for_moves([&](Slot source, Slot target) {
      from.push_back(source), to.push_back(target);
      if (from.size() == most) flush();
    });
    if (!from.empty()) flush();
  });
}

}  // namespace

void bind_table_index(nb::module_& m) {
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
  bind_compaction(index);
}

}  // namespace zch::python
