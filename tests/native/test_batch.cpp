// A Batch against ordered maps.
#include <algorithm>
#include <map>
#include <tuple>

#include "calls.hpp"

namespace zch::test {
namespace {

struct Distinct {
  std::size_t rank, table;
  Id id;
  std::vector<std::int32_t> positions;
};

struct Model {
  std::vector<std::int32_t> sources, bag_starts{0};
  std::vector<Distinct> distinct;

  Model(const Call& call, std::size_t world_size) {
    std::map<std::pair<std::size_t, Id>, std::size_t> places;
    for (const Call::Bag& bag : call.bags()) {
      const std::size_t table = call.features[bag.feature].table;
      for (const std::size_t source : bag.sources) {
        const Id id = call.ids[source];
        const auto [place, is_new] = places.try_emplace({table, id}, distinct.size());
        if (is_new) distinct.push_back({bucket_of(id) * world_size / kBuckets, table, id, {}});
        distinct[place->second].positions.push_back(sources.size());
        sources.push_back(source);
      }
      bag_starts.push_back(sources.size());
    }
    std::ranges::stable_sort(distinct, {}, [](const Distinct& d) {
      return std::tuple(d.rank, d.table, bucket_of(d.id));
    });
  }
};

void check_bags(const Bags& bags, const Call& call, const Model& model) {
  CHECK(std::ranges::equal(bags.sources, model.sources));
  CHECK(std::ranges::equal(bags.starts, model.bag_starts));
  CHECK(bags.order.size() == call.features.size());
  for (std::size_t p = 0; p < bags.positions(); ++p)
    CHECK(bags.ids[p] == call.ids[bags.sources[p]]);
  for (std::size_t s = 0; s < bags.order.size(); ++s) {
    const FeatureInput& feature = call.features.at(bags.order[s]);
    CHECK(bags.layout.rows(s) == call.bags_in(bags.order[s]));
    CHECK(bags.layout.dims[s] == call.dims[feature.table] && bags.poolings[s] == feature.pooling);
  }
}

void check_ids(const Batch& batch, const Model& model) {
  CHECK(batch.ids.size() == model.distinct.size() && batch.starts[0] == 0);
  for (std::int32_t k = 0; k < std::ssize(model.distinct); ++k) {
    const Distinct& want = model.distinct[k];
    CHECK(batch.ids[k] == want.id && batch.counts[k] == want.positions.size());
    const auto positions = batch.positions.span(batch.starts[k], batch.starts[k + 1]);
    CHECK(std::ranges::equal(positions, want.positions));
    for (const std::int32_t p : positions) CHECK(batch.inverse[p] == k);
  }
}

void check_shares(const Batch& batch, const Call& call, const Model& model) {
  std::size_t k = 0, floats = 0;
  for (std::size_t rank = 0; rank < batch.shares.size(); ++rank) {
    const Share& share = batch.shares[rank];
    CHECK(batch.first_of(rank) == k);
    CHECK(share.tables == call.tables && share.layout.dims == call.dims);
    for (std::size_t t = 0; t < call.tables.size(); ++t) {
      CHECK(batch.layout.float_starts[rank * call.tables.size() + t] == floats);
      for (const Id id : share.ids_of(t)) {
        const Distinct& want = model.distinct.at(k++);
        CHECK(want.rank == rank && want.table == t && want.id == id);
        floats += call.dims[t];
      }
    }
  }
  CHECK(k == model.distinct.size() && floats == batch.layout.floats());
}

void compare(const std::string& name, const Call& call, const std::vector<std::size_t>& sizes) {
  for (const std::size_t world_size : sizes) {
    const Model model(call, world_size);
    run_everywhere("batch, " + name + ", world size " + std::to_string(world_size), [&] {
      const Batch batch = call.batch(world_size);
      CHECK(batch.shares.size() == world_size);
      check_bags(batch.bags, call, model);
      check_ids(batch, model);
      check_shares(batch, call, model);
      return hash_of(std::vector(batch.inverse.begin(), batch.inverse.end()));
    });
  }
}

Call one_table(const std::vector<Id>& ids) {
  Call call;
  call.add_unpooled(call.add_table(4), ids);
  return call;
}

void counts_add_up_and_saturate() {
  const Batch batch = one_table({5, 6, 5, 6}).batch(1);
  const std::uint32_t given[] = {2, UINT32_MAX - 1, 3, 7};
  const Buffer<std::uint32_t> totals = batch.total_counts(given);
  CHECK(totals[batch.inverse[0]] == 5 && totals[batch.inverse[1]] == UINT32_MAX);
}

void refuses_bad_input() {
  Call good = one_table({1, 2, 3});
  good.offsets = {0, 2};
  good.features.push_back({good.add_table(8), 0, 3, Pooling::kSum, 0, 2});
  good.batch(2);
  const auto refused = [&](const std::function<void(Call&)>& spoil) {
    Call call = good;
    spoil(call);
    return throws([&] { call.batch(2); });
  };
  for (std::size_t size : {0, 5, 1536}) CHECK(throws([&] { good.batch(size); }));
  CHECK(refused([](Call& c) { c.tables[1] = c.tables[0]; }));
  CHECK(refused([](Call& c) { c.dims.pop_back(); }));
  for (std::int32_t dim : {0, kMaxDim + 1}) CHECK(refused([&](Call& c) { c.dims[0] = dim; }));
  CHECK(refused([](Call& c) { c.features[0].table = 2; }));
  CHECK(refused([](Call& c) { c.features[0].start = 4; }));
  CHECK(refused([](Call& c) { c.features[0].stop = 4; }));
  CHECK(refused([](Call& c) { c.features[1].first_offset = 3; }));
  CHECK(refused([](Call& c) { c.features[1].stop_offset = 3; }));
  CHECK(refused([](Call& c) { c.features[1].stop_offset = 0; }));  // IDs that are in no bag.
  for (const std::vector<std::int64_t>& offsets :
       {std::vector<std::int64_t>{2, 1}, {0, 4}, {-1, 0}, {INT64_MIN, INT64_MAX}}) {
    CHECK(refused([&](Call& c) { c.offsets = offsets; }));
  }
}

}  // namespace

void test_batch() {
  compare("no tables", {}, {1, 3});
  compare("no IDs", one_table({}), {1, 3});
  compare("extremes", one_table({0, -1, INT64_MIN, INT64_MAX, -1, 0, INT64_MIN}), {1, 768});
  compare("one ID repeated", one_table(std::vector<Id>(1000, 42)), {1});
  for (std::size_t size : {1, 255, 257, 70001}) {
    Random random(size);
    std::vector<Id> ids(size);
    for (Id& id : ids) id = random.below(1 + random.below(size)) << 22;
    compare(std::to_string(size) + " IDs", one_table(ids), {1, 6});
  }
  std::vector<Id> one_bucket;
  for (Id id = 0; one_bucket.size() < 3000; ++id) {
    if (bucket_of(id) == kBuckets - 1) one_bucket.push_back(id);
  }
  compare("one bucket", one_table(one_bucket), {1});
  one_bucket.resize(40000, one_bucket.back());  // Some threads' buckets are all empty.
  compare("one bucket, on threads", one_table(one_bucket), {1, 2});

  Call padding = one_table({7, 7, 7});
  padding.features[0].padding = 7;
  compare("only padding", padding, {1, 3});
  Random random(1);
  compare("shared tables", mixed_call(random, {8, 1, 8}, 30, 12), {1, 3, 768});
  compare("shared tables, on threads", mixed_call(random, {8, 1, 64, 3}, 30, 2000), {1, 96});
  std::vector<std::int32_t> dims(200);
  for (std::int32_t& dim : dims) dim = 1 + random.below(64);
  compare("200 tables", mixed_call(random, dims, 300, 150), {1, 16});
  run("batch counts add up and saturate", counts_add_up_and_saturate);
  run("batch refuses bad input", refuses_bad_input);
}

}  // namespace zch::test
