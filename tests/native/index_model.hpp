// What TableIndex should do to one bucket, in ordered maps and without regard to speed.
#pragma once

#include <algorithm>
#include <map>
#include <tuple>

#include "host/table_index.hpp"

namespace zch::test {

struct BucketModel {
  using Records = std::map<Id, Record>;
  using Counts = std::map<Id, std::uint32_t>;
  struct Admission {
    Id id;
    std::optional<Id> victim;
  };

  Policy policy;
  Records live = {}, pending = {};
  TableIndex::Counters counters = {};

  std::size_t quota() const { return policy.quota.value_or(SIZE_MAX); }

  std::size_t expire(std::int64_t clock) {
    const auto stale = [&](const auto& entry) {
      return policy.ttl && clock - entry.second.last_clock > *policy.ttl;
    };
    std::erase_if(pending, stale);
    const std::size_t gone = std::erase_if(live, stale);
    counters[TableIndex::kExpired] += gone;
    return gone;
  }

  std::int64_t next_expiry() const {
    std::int64_t first = INT64_MAX;
    if (!policy.ttl) return first;
    for (const Records* records : {&live, &pending}) {
      for (const auto& entry : *records)
        first = std::min(first, entry.second.last_clock + *policy.ttl + 1);
    }
    return first;
  }

  bool overflows(const Counts& batch, std::int64_t clock) const {
    BucketModel after = *this;
    after.expire(clock);
    for (const auto& entry : batch) after.live[entry.first];
    return after.live.size() > quota();
  }

  std::vector<Admission> step(const Counts& batch, std::int64_t step, std::int64_t clock,
                              bool forced) {
    expire(clock);
    std::vector<Record> newcomers, waiting;
    for (const auto& [id, count] : batch) {
      std::uint64_t total = count;
      if (live.contains(id)) total += live[id].count;
      if (pending.contains(id)) total += pending[id].count;
      pending.erase(id);
      const Record record{id, step, clock,
                          static_cast<std::uint32_t>(std::min<std::uint64_t>(total, UINT32_MAX))};
      (live.contains(id) ? live[id] : newcomers.emplace_back()) = record;
    }

    std::vector<Id> victims = leaving_order(live, step, policy.eviction == Eviction::kLfu);
    if (policy.eviction == Eviction::kNone) victims.clear();
    std::vector<Admission> admissions;
    for (const Record& record : newcomers) {
      const Id id = record.id;
      const bool full = live.size() >= quota();
      if (!forced && record.count < policy.min_count) {
        waiting.push_back(record);
      } else if (full && victims.empty()) {
        ++counters[TableIndex::kRejected];
        if (policy.min_count > 1) waiting.push_back(record);
      } else {
        admissions.push_back({id, full ? std::optional(drop(live, victims)) : std::nullopt});
        counters[TableIndex::kEvicted] += full;
        live[id] = record;
      }
    }

    std::vector<Id> oldest = leaving_order(pending, step, false);
    for (const Record& record : waiting) {
      if (pending.size() >= 4096 + 4 * policy.quota.value_or(live.size())) {
        if (oldest.empty()) break;
        drop(pending, oldest);
      }
      pending[Id{record.id}] = record;
    }
    return admissions;
  }

  std::size_t trim(std::int64_t clock) {
    std::size_t dropped = expire(clock);
    std::vector<Id> victims = leaving_order(live, INT64_MAX, policy.eviction == Eviction::kLfu);
    for (; live.size() > quota(); ++dropped, ++counters[TableIndex::kEvicted]) drop(live, victims);
    return dropped;
  }

  // The IDs last seen before `step`, with the first to leave at the back.
  static std::vector<Id> leaving_order(const Records& records, std::int64_t step, bool by_count) {
    std::vector<std::tuple<std::uint32_t, std::int64_t, Id>> keys;
    for (const auto& [id, record] : records) {
      const std::int64_t last_step = record.last_step;
      if (last_step < step) keys.emplace_back(by_count ? record.count : 0, last_step, id);
    }
    std::sort(keys.rbegin(), keys.rend());
    std::vector<Id> ids;
    for (const auto& key : keys) ids.push_back(std::get<2>(key));
    return ids;
  }

  static Id drop(Records& records, std::vector<Id>& order) {
    const Id id = order.back();
    order.pop_back();
    records.erase(id);
    return id;
  }
};

}  // namespace zch::test
