// From the rows of a batch's distinct IDs to a row per bag, and the bags' gradients back.
#pragma once

#include "host/batch.hpp"
#include "host/reduce.hpp"

namespace zch {

// `rows` has a pointer per distinct ID, and `out` one per feature of the caller. `weights` has
// one for each of the caller's IDs, or is null; they are all ones but in summed features. `winners`
// gets, for each float of the max-pooled features, the position that it came from.
void pool(const Batch& batch, const RowPointer* rows, const float* weights, float* const* out,
          std::int32_t* winners);

// Whether each bag is one ID, and its output that ID's row. Then `place` can do for `pool`.
bool has_bags_of_one(const Batch& batch);

// Writes some rows of a rank's share to their bags, so that the others need not have arrived.
// Throws std::invalid_argument unless `rows` are whole ones, from the share's `first_float` on.
void place(const Batch& batch, std::size_t rank, std::size_t first_float,
           std::span<const float> rows, float* const* out);

// For per-sample weights: each position of one segment of the bags gives its row times its bag's
// gradient. `rows` follow the batch's layout. `out` stands for the caller's IDs from `first_id` on,
// and padding's stay as they are. Throws std::invalid_argument if it lacks one.
void weight_gradients(const Batch& batch, std::size_t segment, const float* rows,
                      const float* gradients, std::size_t first_id, std::span<float> out);

// The gradients of one feature's bags.
struct BagGradients {
  const float* data;
  std::size_t stride;  // In floats, from one bag's to the next.
};

// The summed gradient of each distinct ID, not yet added up. The optimizer can add each as it
// applies it, which spares a round trip through memory.
class GradientSums {
 public:
  // `gradients` go by the caller's features. Unless it is to `copy` them, they must outlast it,
  // unchanged. So must the batch. `weights` and `winners` are those of `pool`.
  GradientSums(const Batch& batch, std::span<const BagGradients> gradients, const float* weights,
               const std::int32_t* winners, bool copy);

  const Batch& batch() const { return batch_; }
  // Once only, by 1 or more.
  void divide(float divisor) { divisor_ = divisor; }
  // Sum 0 is that of the rank's first ID.
  Terms of_rank(std::size_t rank) const;
  // True proves that all sums are finite, without adding them up.
  bool are_moderate() const;
  // `out` follows the batch's layout. Returns whether all are finite.
  bool add_up(float* out) const;

 private:
  void derive_terms(std::span<const BagGradients> gradients, const std::int32_t* winners);

  const Batch& batch_;
  std::vector<BagGradients> sources_;  // Per segment of the bags: where its terms are.
  Layout derived_layout_;              // Per segment: its terms that are in `derived_`, if any.
  Buffer<float> derived_;
  bool derived_are_moderate_ = true;
  float divisor_ = 1;
  Buffer<RowPointer> terms_;  // Per position.
  Buffer<float> weights_;     // In the order of the batch's `positions`; empty for ones.
};

}  // namespace zch
