// The native engine on a CPU: a shard's index, and its rows in host memory or a SpillCache.
// Const calls may overlap each other; the others need the engine to themselves.
#pragma once

#include <functional>

#include "host/reduce.hpp"
#include "host/shard_index.hpp"

namespace zch {

// Where the rows of a share's IDs are. Most are read in place, so they are good only while the
// index has `stamp`.
struct FoundRows {
  const ShardIndex* index;
  std::uint64_t stamp;
  const Layout* layout;
  Buffer<RowPointer> rows;  // Per ID.
  Buffer<float> initial, unpacked;
  SpillCache::Found spilled;

  // Throws std::logic_error if the rows may have moved.
  const RowPointer* checked() const;
};

// What a step brings beside its IDs. A removal needs none of it.
struct StepValues {
  const std::uint32_t* counts = nullptr;  // Of an update.
  const float* rows = nullptr;            // Summed gradients, or weights to assign.
  std::optional<Terms> sums;              // Gradients that are yet to be summed, in their place.
  const double *lr = nullptr, *momentum = nullptr;  // Of an update, per table.
  // Of an assignment: the tables' optimizer state end to end, and each one's width. That is the
  // full width, or 0 for zeros. Null stands for zeros throughout.
  const float* state = nullptr;
  const std::int32_t* state_dims = nullptr;
};

class HostEngine {
 public:
  HostEngine(std::uint32_t first_bucket, std::uint32_t buckets, RowFormat format,
             std::shared_ptr<SpillCache> cache = nullptr)
      : index_(first_bucket, buckets, format, cache ? RowHome::kSpilled : RowHome::kHost, cache) {}

  ShardIndex& index() { return index_; }

  // An ID without a row reads its initial vector, or zeros. The share outlasts the result.
  FoundRows read(Share& share, bool zero_missing) const;
  // For a plan of `index()`. After this, its commit cannot fail.
  void reserve(StepPlan& plan);
  // Calls `before_rows` once the index has changed, while the slots still hold their old rows.
  void commit(StepPlan& plan, const StepValues& values, std::optional<std::int64_t> watched,
              const std::function<void()>& before_rows);

 private:
  void bring_in(StepPlan& plan);
  void assign(const StepPlan& plan, const StepValues& values);
  template <class GradientOf>
  void apply(const StepPlan& plan, const StepValues& values, std::size_t terms,
             const GradientOf& gradient_of);

  ShardIndex index_;
};

}  // namespace zch
