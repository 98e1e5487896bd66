#include "host/engine.hpp"

#include <nanobind/stl/pair.h>

#include <memory>

#include "python/bindings.hpp"

namespace zch::python {
namespace {

using Doubles = const std::optional<Array<const double>>&;
using Counts = const std::optional<Array<const uint32_t>>&;

void bind_schema(nb::module_& m) {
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
      .value("adamw", Rule::kAdamW)
      .value("rowwise_adam", Rule::kRowwiseAdam)
      .value("ftrl", Rule::kFtrl)
      .value("custom", Rule::kCustom);
  m.def("state_rows", state_rows).def("state_width", state_width);
  nb::class_<Initializer>(m, "Initializer")
      .def(nb::init<Distribution, std::uint64_t, double, double, bool>());
  nb::class_<TableSpec>(m, "TableSpec")
      .def(nb::init<TableNumber, int32_t, Policy, Initializer, Rule, double, double, double, double,
                    double, size_t>());
  nb::class_<Schema>(m, "Schema")
      .def("__init__",
           [](Schema* self, nb::handle specs) { new (self) Schema(vector_of<TableSpec>(specs)); })
      .def("find_unknown", &Schema::find_unknown);
}

void bind_tables(nb::module_& m) {
  nb::enum_<RowFormat>(m, "RowFormat")
      .value("training", RowFormat::kTraining)
      .value("float32", RowFormat::kFloat32)
      .value("float16", RowFormat::kFloat16)
      .value("bfloat16", RowFormat::kBfloat16)
      .value("int8", RowFormat::kInt8);
  nb::enum_<RowHome>(m, "RowHome")
      .value("host", RowHome::kHost)
      .value("pages", RowHome::kPages)
      .value("extents", RowHome::kExtents)
      .value("pinned", RowHome::kPinned)
      .value("spilled", RowHome::kSpilled);
  m.attr("PAGE_ROWS") = kPageRows;
  nb::class_<Footprint>(m, "Footprint")
      .def(nb::init<size_t, size_t>())
      .def_ro("index", &Footprint::index)
      .def_ro("rows", &Footprint::rows)
      .def_ro("spilled", &Footprint::spilled);
  nb::class_<Rows>(m, "Rows")
      .def("reserve", &Rows::reserve, kNoGil)
      .def("shrink", &Rows::shrink, kNoGil)
      .def(
          "move",
          [](Rows& rows, Indices from, Indices to) {
            rows.move(view(from), {sized(to, from.size()), from.size()});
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
          kNoGil)
      .def("cache_figures",
           [](const Rows& rows) {
             if (!rows.cache()) return SpillCache::Figures{};
             return without_gil([&] { return rows.cache()->figures(*rows.spilled()); });
           })
      .def_prop_ro("state_dim", &Rows::state_dim);
  nb::class_<OpenTable>(m, "OpenTable")
      .def_prop_ro("number", [](const OpenTable& self) { return self.spec.number; })
      .def_ro("ordinal", &OpenTable::ordinal)
      .def_ro("last_change", &OpenTable::last_change)
      .def_prop_ro(
          "index", [](OpenTable& self) { return &self.index; }, kViewsSelf)
      .def_prop_ro(
          "rows", [](OpenTable& self) { return &self.rows; }, kViewsSelf)
      .def("is_sparse", &OpenTable::is_sparse)
      .def("footprint", &OpenTable::footprint)
      .def("growth", &OpenTable::growth);
}

void bind_plan(nb::module_& m) {
  nb::class_<StepPlan>(m, "StepPlan")
      .def_ro("growth", &StepPlan::growth)
      .def_ro("working_set", &StepPlan::working_set)
      .def("release_rows", [](StepPlan& self) { self.hold.reset(); })
      .def_ro("overflow", &StepPlan::overflow)
      .def_ro("too_large", &StepPlan::too_large)
      .def_ro("changed", &StepPlan::changed)
      .def_prop_ro(
          "slots", [](const StepPlan& self) { return view_of(self.slots); }, kViewsSelf)
      .def_prop_ro(
          "outcomes", [](const StepPlan& self) { return view_of(self.outcomes); }, kViewsSelf)
      .def("slot_ends",
           [](const StepPlan& self) {
             std::vector<int64_t> ends(self.share->tables.size());
             for (const auto& part : self.parts) ends[part.segment] = part.plan.slot_end;
             return owned(std::move(ends));
           })
      .def("rejected", [](const StepPlan& self) {
        nb::list counts;
        for (const auto& part : self.parts) {
          if (part.rejected) counts.append(nb::make_tuple(part.table->spec.number, part.rejected));
        }
        return counts;
      });
}

StepKind kind_of(int kind) {
  if (kind < 1 || kind > 3) throw std::invalid_argument("the kind of step is unknown");
  return StepKind(kind);
}

// nanobind's own conversion to a shared_ptr ends the process if it gets no memory.
void declare(ShardIndex& self, nb::handle_t<Schema> schema) {
  const auto owner = std::make_shared<nb::object>(nb::borrow(schema));
  self.declare({owner, nb::cast<const Schema*>(schema)});
}

void bind_shard_index(nb::module_& m) {
  nb::class_<ShardIndex>(m, "ShardIndex")
      .def(nb::init<uint32_t, uint32_t, RowFormat, RowHome>())
      .def("declare", declare)
      .def_prop_ro("footprint", &ShardIndex::footprint)
      .def_prop_ro("open_count", [](const ShardIndex& self) { return self.open_tables().size(); })
      .def(
          "at",
          [](const ShardIndex& self, size_t ordinal) {
            if (ordinal >= self.open_tables().size()) throw std::out_of_range("ordinal");
            return self.open_tables()[ordinal].get();
          },
          kViewsSelf)
      .def("open", &ShardIndex::open, kViewsSelf)
      .def("recount", &ShardIndex::recount)
      .def_prop_ro("wants_compaction", &ShardIndex::wants_compaction)
      .def("compactable", &ShardIndex::compactable)
      .def("shed", &ShardIndex::shed)
      .def(
          "fill_initial",
          [](const ShardIndex& self, const Share& share, Indices positions, Floats out) {
            self.fill_initial(share, view(positions), view(out));
          },
          kNoGil)
      .def("ordinals",
           [](const ShardIndex& self, const Share& share) {
             std::vector<int64_t> ordinals;
             for (const OpenTable* table : self.resolve(share)) {
               ordinals.push_back(table ? table->ordinal : -1);
             }
             return owned(std::move(ordinals));
           })
      .def("dithers",
           [](const ShardIndex& self, const Share& share, std::uint64_t step) {
             std::vector<int64_t> words;
             for (size_t t = 0; t < share.tables.size(); ++t) {
               const std::uint64_t key =
                   Dither::step_key(self.spec_of(share.tables[t]).initializer.key, step);
               for (const Id id : share.ids_of(t)) words.push_back(Dither(key, id).word());
             }
             return owned(std::move(words));
           })
      .def(
          "find", [](const ShardIndex& self, Share& share) { self.find(share); }, kNoGil)
      .def(
          "initial_vectors",
          [](const ShardIndex& self, const Share& share, Indices positions) {
            return owned(without_gil([&] { return self.initial_vectors(share, view(positions)); }));
          })
      .def(
          "plan",
          [](const ShardIndex& self, const Share& share, int kind, int64_t step, int64_t clock,
             Counts counts) {
            const uint32_t* given = sized(counts, share.ids.size());
            return without_gil([&] { return self.plan(share, kind_of(kind), step, clock, given); });
          },
          nb::keep_alive<0, 1>(), nb::keep_alive<0, 2>())
      .def("reserve", &ShardIndex::reserve, kNoGil)
      .def(
          "commit",
          [](ShardIndex& self, StepPlan& plan, Counts counts, std::optional<int64_t> watched) {
            self.commit(plan, sized(counts, plan.share->ids.size()), watched);
          },
          kNoGil);
}

// A table's state has its full width, or none for zeros.
void check_state(const StepPlan& plan, const Array<const float>& state, Indices widths) {
  const Layout& layout = plan.share->layout;
  const int32_t* width = sized(widths, layout.segments());
  size_t end = 0;
  for (const auto& part : plan.parts) {
    const size_t t = part.segment;
    if (width[t] == 0) continue;
    end += layout.rows(t) * width[t];
    if (size_t(width[t]) != part.table->spec.state_dim() || end > state.size()) {
      throw std::invalid_argument("the state has the wrong shape");
    }
  }
}

void commit(HostEngine& engine, StepPlan& plan, std::optional<nb::object> rows, Counts counts,
            Doubles lr, Doubles momentum, const std::optional<Array<const float>>& state,
            const std::optional<Array<const int32_t>>& state_dims, std::optional<int64_t> watched,
            const std::optional<nb::callable>& before_rows) {
  const Share& share = *plan.share;
  StepValues values;
  values.counts = sized(counts, share.ids.size());
  values.lr = sized(lr, share.tables.size()),
  values.momentum = sized(momentum, share.tables.size());
  const bool updates = plan.kind == StepKind::kUpdate;
  if ((plan.kind != StepKind::kRemove && !rows) || (updates && !(lr && momentum))) {
    throw std::invalid_argument("the step lacks its values or its rates");
  }
  Array<const float> flat;
  if (const PartOfSums* part; updates && nb::try_cast(*rows, part) && &part->share() == &share) {
    values.sums = part->sums->of_rank(part->rank);
  } else if (rows) {
    values.rows = (flat = flat_of(*rows, share.layout.floats())).data();
  }
  if (plan.kind == StepKind::kAssign && state) {
    check_state(plan, *state, state_dims.value());
    values.state = state->data(), values.state_dims = state_dims->data();
  }
  const auto hand_over = [&] {
    if (!before_rows) return;
    const nb::gil_scoped_acquire held;
    (*before_rows)(nb::cast(&plan, nb::rv_policy::reference));
  };
  const nb::gil_scoped_release released;
  engine.commit(plan, values, watched, std::cref(hand_over));  // A copy would go to the heap.
}

void bind_host_engine(nb::module_& m) {
  nb::class_<FoundRows>(m, "FoundRows").def("flat", [](const FoundRows& self) {
    Buffer<float> out(self.layout->floats());
    without_gil([&] { gather_rows(*self.layout, self.checked(), out.data()); });
    return owned(std::move(out));
  });
  nb::class_<HostEngine>(m, "HostEngine")
      .def(nb::init<uint32_t, uint32_t, RowFormat>())
      .def("__init__",
           [](HostEngine* self, uint32_t first, uint32_t buckets, RowFormat format,
              const SharedSpillCache& cache) {
             new (self) HostEngine(first, buckets, format, cache.cache);
           })
      .def_prop_ro("index", &HostEngine::index, kViewsSelf)
      .def(
          "read",
          [](const HostEngine& self, Share& share, bool zero_missing) {
            return without_gil([&] { return self.read(share, zero_missing); });
          },
          nb::keep_alive<0, 1>(), nb::keep_alive<0, 2>())
      .def("reserve", &HostEngine::reserve, kNoGil)
      .def("commit", commit);
}

}  // namespace

void bind_engine(nb::module_& m) {
  bind_schema(m);
  bind_tables(m);
  bind_plan(m);
  bind_shard_index(m);
  bind_host_engine(m);
}

}  // namespace zch::python
