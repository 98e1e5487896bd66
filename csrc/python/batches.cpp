#include "host/engine.hpp"
#include "python/bindings.hpp"

namespace zch::python {
namespace {

using Numbers = const Array<const TableNumber>&;
using Longs = const Array<const int64_t>&;
using MaybeLongs = const std::optional<Array<const int64_t>>&;
using Weights = const std::optional<Array<const float>>&;

template <class Range>
std::vector<int64_t> differences(const Range& starts) {
  std::vector<int64_t> sizes(starts.size() - 1);
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = starts[i + 1] - starts[i];
  return sizes;
}

// Adds each table's IDs, and those that were not found, to its line of `totals`.
void tally(const Share& share, const Array<const bool>& found, const Array<int64_t>& totals) {
  const Layout& layout = share.layout;
  const bool* flags = sized(found, layout.rows());
  int64_t* line = sized(totals, 2 * layout.segments());
  for (size_t t = 0; t < layout.segments(); ++t, line += 2) {
    line[0] += layout.rows(t);
    line[1] += std::count(flags + layout.starts[t], flags + layout.starts[t + 1], false);
  }
}

void bind_share(nb::module_& m) {
  nb::class_<Share>(m, "Share")
      .def("__init__",
           [](Share* self, Numbers tables, Indices dims, Longs sizes, Ids ids) {
             const nb::gil_scoped_release released;
             std::vector<int32_t> narrow;
             for (int64_t size : view(sizes))
               narrow.push_back(std::clamp<int64_t>(size, -1, INT32_MAX));
             new (self) Share(view(tables), view(dims), narrow, view(ids));
           })
      .def_prop_ro(
          "tables", [](const Share& self) { return view_of(self.tables); }, kViewsSelf)
      .def_prop_ro(
          "dims", [](const Share& self) { return view_of(self.layout.dims); }, kViewsSelf)
      .def_prop_ro(
          "sizes", [](const Share& self) { return owned(differences(self.layout.starts)); },
          nb::rv_policy::move)
      .def_prop_ro(
          "ids", [](const Share& self) { return view_of(self.ids); }, kViewsSelf)
      .def_prop_ro(
          "slots", [](const Share& self) { return view_of(self.slots); }, kViewsSelf)
      .def_prop_ro("size", [](const Share& self) { return self.layout.rows(); })
      .def_prop_ro("floats", [](const Share& self) { return self.layout.floats(); })
      .def("same_as", &Share::operator==)
      .def("find_stray", &Share::find_stray, kNoGil)
      .def("find_repeat", &Share::find_repeat, kNoGil)
      .def("whole_rows", [](const Share& self, size_t done,
                            size_t most) { return self.layout.whole_rows(done, most); })
      .def("tally", tally)
      .def("squares", [](const Share& self, const Array<const float>& values, Indices order,
                         uint32_t first, uint32_t last) {
        const float* rows = sized(values, self.layout.floats());
        return owned(without_gil([&] { return self.squares(rows, view(order), first, last); }));
      });
}

// `pooled` has a line per feature, of (pooling, whether it has padding, the padding).
void make_batch(Batch* self, Numbers tables, Indices dims, Longs table_of, size_t world_size,
                Ids ids, Longs starts, Longs stops, MaybeLongs pooled, MaybeLongs offsets,
                MaybeLongs first_offsets, MaybeLongs stop_offsets, bool side_by_side) {
  const nb::gil_scoped_release released;
  const size_t count = table_of.size();
  const int64_t *start = sized(starts, count), *stop = sized(stops, count);
  const int64_t *line = sized(pooled, 3 * count), *first = sized(first_offsets, count),
                *last = sized(stop_offsets, count);
  std::vector<FeatureInput> features(count);
  for (size_t f = 0; f < count; ++f) {
    features[f] = {size_t(table_of.data()[f]), size_t(start[f]), size_t(stop[f])};
    if (!line) continue;
    if (!first || !last || size_t(line[3 * f]) > size_t(Pooling::kMax)) {
      throw std::invalid_argument("a pooling is unknown, or has no offsets");
    }
    features[f].pooling = Pooling(line[3 * f]);
    features[f].first_offset = first[f], features[f].stop_offset = last[f];
    if (line[3 * f + 1]) features[f].padding = line[3 * f + 2];
  }
  new (self) Batch(view(tables), view(dims), features, view(ids),
                   offsets ? view(*offsets) : std::span<const int64_t>(), world_size, side_by_side);
}

// A line of (bags, dim) for each of the caller's features.
auto outputs_of(const Batch& batch) {
  const Layout& layout = batch.bags.layout;
  std::vector<int64_t> lines(2 * layout.segments());
  for (size_t s = 0; s < layout.segments(); ++s) {
    int64_t* line = &lines[2 * batch.bags.order[s]];
    line[0] = layout.rows(s), line[1] = layout.dims[s];
  }
  return owned(std::move(lines));
}

// Unless they are side by side, each feature has memory of its own, so that a caller who keeps one
// does not keep all.
struct Outputs {
  explicit Outputs(const Batch& batch) : batch(batch), pointers(batch.bags.layout.segments()) {
    const Layout& layout = batch.bags.layout;
    std::vector<size_t> segments(pointers.size());  // By feature.
    for (size_t s = 0; s < segments.size(); ++s) segments[batch.bags.order[s]] = s;
    if (batch.joint_width) buffers.emplace_back(layout.floats());
    for (size_t feature = 0, column = 0; feature < segments.size(); ++feature) {
      const size_t rows = layout.rows(segments[feature]), dim = layout.dims[segments[feature]];
      if (!batch.joint_width) {
        pointers[feature] = buffers.emplace_back(rows * dim).data();
      } else if (rows > 0) {
        pointers[feature] = buffers[0].data() + std::exchange(column, column + dim);
      }
    }
  }
  Outputs(const Outputs&) = delete;

  nb::list take() {
    nb::list arrays;
    for (Buffer<float>& buffer : std::exchange(buffers, {}))
      arrays.append(owned(std::move(buffer)));
    return arrays;
  }

  const Batch& batch;
  std::vector<Buffer<float>> buffers;
  std::vector<float*> pointers;
};

void bind_outputs(nb::module_& m) {
  nb::class_<Outputs>(m, "Outputs")
      .def(
          "__init__",
          [](Outputs* self, const Batch& batch) {
            if (!has_bags_of_one(batch)) throw std::invalid_argument("the batch needs pooling");
            new (self) Outputs(batch);
          },
          nb::keep_alive<1, 2>())
      .def(
          "place",
          [](Outputs& self, size_t rank, size_t first_float, const Array<const float>& rows) {
            if (self.buffers.empty()) throw std::logic_error("the outputs were taken");
            place(self.batch, rank, first_float, view(rows), self.pointers.data());
          },
          kNoGil)
      .def("take", &Outputs::take);
}

// `rows` has an entry per rank, which is passed over if the rank has no IDs.
auto pool_rows(const Batch& batch, const nb::list& rows, Weights weights,
               const Array<int32_t>& winners) {
  if (rows.size() != batch.shares.size())
    throw std::invalid_argument("there must be rows per rank");
  const Buffer<RowPointer> pointers(batch.ids.size());
  std::vector<Array<const float>> flats;
  for (size_t rank = 0; rank < batch.shares.size(); ++rank) {
    const Layout& layout = batch.shares[rank].layout;
    RowPointer* out = pointers.data() + batch.first_of(rank);
    if (layout.rows() == 0) continue;
    if (const FoundRows* found;
        nb::try_cast(rows[rank], found) && found && found->layout == &layout) {
      std::copy_n(found->checked(), layout.rows(), out);
      continue;
    }
    const float* row = flats.emplace_back(flat_of(rows[rank], layout.floats())).data();
    for (size_t t = 0; t < layout.segments(); ++t) {
      for (size_t left = layout.rows(t); left > 0; --left, row += layout.dims[t]) *out++ = row;
    }
  }
  Outputs outputs(batch);
  without_gil([&] {
    pool(batch, pointers.data(), sized(weights, batch.bags.source_size), outputs.pointers.data(),
         sized(winners, batch.bags.max_starts.back()));
  });
  return outputs.take();
}

auto gradients_of_weights(const Batch& batch, int32_t feature, uint32_t first_id, uint32_t stop_id,
                          const Array<const float>& rows, const Array<const float>& gradients) {
  const Layout& layout = batch.bags.layout;
  const size_t s = std::ranges::find(batch.bags.order, feature) - batch.bags.order.begin();
  if (s == layout.segments() || first_id > stop_id) throw std::out_of_range("feature");
  std::vector<float> out(stop_id - first_id);
  without_gil([&] {
    weight_gradients(batch, s, sized(rows, batch.layout.floats()),
                     sized(gradients, layout.rows(s) * layout.dims[s]), first_id, out);
  });
  return owned(std::move(out));
}

void bind_batch(nb::module_& m) {
  nb::class_<Batch>(m, "Batch")
      .def("__init__", make_batch)
      .def("shares",
           [](nb::pointer_and_handle<Batch> self) {
             nb::list shares;
             for (Share& share : self.p->shares)
               shares.append(nb::cast(&share, kViewsSelf, self.h));
             return shares;
           })
      .def_prop_ro(
          "ids", [](const Batch& self) { return view_of(self.ids); }, kViewsSelf)
      .def_prop_ro(
          "counts", [](const Batch& self) { return view_of(self.counts); }, kViewsSelf)
      .def_prop_ro(
          "inverse", [](const Batch& self) { return view_of(self.inverse); }, kViewsSelf)
      .def_prop_ro(
          "positions", [](const Batch& self) { return view_of(self.positions); }, kViewsSelf)
      .def_prop_ro(
          "starts", [](const Batch& self) { return view_of(self.starts); }, kViewsSelf)
      .def_prop_ro(
          "sizes", [](const Batch& self) { return owned(differences(self.layout.starts)); },
          nb::rv_policy::move)
      .def_prop_ro(
          "sources", [](const Batch& self) { return view_of(self.bags.sources); }, kViewsSelf)
      .def_prop_ro(
          "bag_starts", [](const Batch& self) { return view_of(self.bags.starts); }, kViewsSelf)
      .def_prop_ro(
          "feature_order", [](const Batch& self) { return view_of(self.bags.order); }, kViewsSelf)
      .def_prop_ro("floats", [](const Batch& self) { return self.layout.floats(); })
      .def_prop_ro("bag_floats", [](const Batch& self) { return self.bags.layout.floats(); })
      .def_prop_ro("max_floats", [](const Batch& self) { return self.bags.max_starts.back(); })
      .def_prop_ro("has_bags_of_one", has_bags_of_one)
      .def("outputs", outputs_of)
      .def("total_counts",
           [](const Batch& self, const Array<const uint32_t>& counts) {
             const uint32_t* given = sized(counts, self.bags.source_size);
             return owned(without_gil([&] { return self.total_counts(given); }));
           })
      .def("counts_in",
           [](const Batch& self, const Array<const bool>& features) {
             const bool* chosen = sized(features, self.bags.order.size());
             return owned(without_gil([&] { return self.counts_in(chosen); }));
           })
      .def("weight_gradients", gradients_of_weights)
      .def("pool", pool_rows);
}

// An array with a line per bag, or one that is contiguous and has that many floats from `offset`.
BagGradients gradients_in(const Strided& array, int64_t offset, size_t bags, size_t dim) {
  if (array.ndim() == 2 && array.shape(0) == bags && array.shape(1) == dim && offset == 0 &&
      (array.stride(1) == 1 || dim == 1) && array.stride(0) >= 0) {
    return {array.data(), bags > 1 ? size_t(array.stride(0)) : dim};
  }
  bool fits = offset >= 0 && offset + bags * dim <= array.size();
  for (size_t axis = array.ndim(), step = 1; axis-- > 0; step *= array.shape(axis)) {
    fits &= array.shape(axis) < 2 || array.stride(axis) == int64_t(step);
  }
  if (!fits && bags > 0) throw std::invalid_argument("gradients have the wrong shape");
  return {array.data() + offset, dim};
}

// `where` has a line of (array, first float) per feature. Without it, each has its own array.
void make_sums(BoundSums* self, const Batch& batch, nb::handle given, MaybeLongs where,
               Weights weights, const Array<const int32_t>& winners, bool copy) {
  std::vector<Strided> arrays = vector_of<Strided>(given);
  const Layout& layout = batch.bags.layout;
  const int64_t* lines = sized(where, 2 * layout.segments());
  std::vector<BagGradients> gradients(layout.segments());
  for (size_t s = 0; s < layout.segments(); ++s) {
    const size_t f = batch.bags.order[s];
    gradients[f] = gradients_in(arrays.at(lines ? lines[2 * f] : f), lines ? lines[2 * f + 1] : 0,
                                layout.rows(s), layout.dims[s]);
  }
  without_gil([&] {
    new (self) BoundSums(batch, gradients, sized(weights, batch.bags.source_size),
                         sized(winners, batch.bags.max_starts.back()), copy);
  });
  if (!copy) self->arrays = std::move(arrays);
}

void bind_sums(nb::module_& m) {
  nb::class_<BoundSums>(m, "GradientSums")
      .def("__init__", make_sums, nb::keep_alive<1, 2>())
      .def("divide", &GradientSums::divide)
      .def("are_moderate", &GradientSums::are_moderate, kNoGil)
      .def("add_up",
           [](const BoundSums& self) {
             Buffer<float> out(self.batch().layout.floats());
             const bool finite = without_gil([&] { return self.add_up(out.data()); });
             return nb::make_tuple(owned(std::move(out)), finite);
           })
      .def(
          "part",
          [](const BoundSums& self, size_t rank) {
            if (rank >= self.batch().shares.size()) throw std::out_of_range("rank");
            return PartOfSums{&self, rank};
          },
          nb::keep_alive<0, 1>());
  nb::class_<PartOfSums>(m, "PartOfSums").def("flat", [](const PartOfSums& self) {
    const Layout& layout = self.share().layout;
    Buffer<float> out(layout.floats());
    without_gil([&] { sum_terms(layout, self.sums->of_rank(self.rank), out.data()); });
    return owned(std::move(out));
  });
}

}  // namespace

void bind_batches(nb::module_& m) {
  bind_share(m);
  bind_batch(m);
  bind_outputs(m);
  bind_sums(m);
}

}  // namespace zch::python
