// What a caller gives a Batch, and its bags as plain lists.
#pragma once

#include "harness.hpp"
#include "host/batch.hpp"

namespace zch::test {

struct Call {
  struct Bag {
    std::size_t feature, row;          // The caller's feature, and which of its bags this is.
    std::vector<std::size_t> sources;  // Where its IDs are in `ids`, without the padding.
  };

  std::vector<TableNumber> tables;
  std::vector<std::int32_t> dims;
  std::vector<FeatureInput> features;
  std::vector<Id> ids;
  std::vector<std::int64_t> offsets;

  std::size_t add_table(std::int32_t dim) {
    tables.push_back(mix(tables.size() + 1));
    dims.push_back(dim);
    return tables.size() - 1;
  }

  void add_unpooled(std::size_t table, const std::vector<Id>& more) {
    features.push_back({table, ids.size(), ids.size() + more.size()});
    ids.insert(ids.end(), more.begin(), more.end());
  }

  // IDs are below `among`, and the low ones repeat often. Some pooled bags are empty.
  void add_random(Random& random, std::size_t table, Pooling pooling, std::size_t bags,
                  std::size_t among, std::optional<Id> padding = std::nullopt) {
    const std::size_t start = ids.size(), first_offset = offsets.size();
    const std::int64_t base = random.below(2) * start;  // Offsets need not begin at 0.
    for (std::size_t b = 0; b < bags; ++b) {
      if (pooling != Pooling::kNone) offsets.push_back(base + ids.size() - start);
      for (auto left = pooling == Pooling::kNone ? 1 : random.below(5); left > 0; --left) {
        ids.push_back(random.below(1 + random.below(among)));
      }
    }
    features.push_back({table, start, ids.size(), pooling, first_offset, offsets.size(), padding});
  }

  Batch batch(std::size_t world_size) const {
    return Batch(tables, dims, features, ids, offsets, world_size);
  }

  std::size_t bags_in(std::size_t feature) const {
    const FeatureInput& f = features[feature];
    return f.pooling == Pooling::kNone ? f.stop - f.start : f.stop_offset - f.first_offset;
  }

  // By table, then by feature.
  std::vector<Bag> bags() const {
    std::vector<Bag> all;
    for (std::size_t table = 0; table < tables.size(); ++table) {
      for (std::size_t f = 0; f < features.size(); ++f) {
        if (features[f].table != table) continue;
        for (std::size_t b = 0; b < bags_in(f); ++b) {
          Bag& bag = all.emplace_back(Bag{f, b, {}});
          for (std::size_t at = start_of(f, b); at < start_of(f, b + 1); ++at) {
            if (features[f].padding != ids[at]) bag.sources.push_back(at);
          }
        }
      }
    }
    return all;
  }

 private:
  std::size_t start_of(std::size_t feature, std::size_t bag) const {
    const FeatureInput& f = features[feature];
    if (bag == bags_in(feature)) return f.stop;
    if (f.pooling == Pooling::kNone) return f.start + bag;
    return f.start + offsets[f.first_offset + bag] - offsets[f.first_offset];
  }
};

// Every pooling, with and without padding, on tables that features share or that none reads.
inline Call mixed_call(Random& random, const std::vector<std::int32_t>& dims, std::size_t features,
                       std::size_t most_bags) {
  Call call;
  for (const std::int32_t dim : dims) call.add_table(dim);
  for (std::size_t f = 0; f < features; ++f) {
    const std::size_t table = random.below(dims.size());
    const std::size_t bags = f % 7 == 6 ? 0 : 1 + random.below(most_bags);
    const std::optional<Id> padding = f % 3 == 0 ? std::optional<Id>(1) : std::nullopt;
    call.add_random(random, table, static_cast<Pooling>(f % 4), bags, f % 5 ? 2 * bags : 3,
                    padding);
  }
  return call;
}

}  // namespace zch::test
