// Adds up the trainers' parts of an update, one part at a time, so that a worker can begin while
// later ones are on their way. An ID's gradients are added in the order of the parts.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "host/share.hpp"

namespace zch {

struct Rates {
  double lr, momentum;

  bool operator==(const Rates&) const = default;
};

// Its tables go by dim, and a table's IDs by bucket and then in the order of first sight.
struct MergedUpdate {
  Share share;
  Buffer<float> gradients;
  Buffer<std::uint32_t> counts;
  std::vector<double> lr, momentum;       // Per table.
  std::optional<TableNumber> overflowed;  // A table in which a sum is not finite.
};

class UpdateMerger {
 public:
  // The share's IDs are distinct. `gradients` must outlast the merger, unchanged: a row is copied
  // only when a second part has its ID. After an exception the merger is of no use.
  void add(const Share& share, const float* gradients, const std::uint32_t* counts,
           const double* lr, const double* momentum);

  // A table to which two parts gave different rates.
  std::optional<TableNumber> disputed() const { return disputed_; }
  // Each sum is divided by the number of parts. Counts saturate.
  MergedUpdate averaged() const;

 private:
  struct Table {
    TableNumber number;
    std::int32_t dim;
    Rates rates;
  };
  struct Entry {
    Id id;
    const float* sum;  // Its first part's row, until it has one of its own.
    std::uint32_t count;
    std::uint32_t table : 31, owns_sum : 1;
  };

  std::uint32_t table_of(const Share& share, std::size_t segment, Rates rates);
  void reserve(std::size_t entries);
  std::size_t first_cell(std::uint32_t table, Id id) const;
  std::int32_t& cell_of(std::uint32_t table, Id id);
  float* new_row(std::size_t dim);
  std::vector<std::int32_t> in_order(const std::vector<std::uint32_t>& place_of_table) const;

  std::size_t parts_ = 0;
  std::vector<Table> tables_;
  std::unordered_map<TableNumber, std::uint32_t> table_by_number_;
  std::optional<TableNumber> disputed_;
  std::vector<Entry> entries_;         // In the order of first sight.
  std::vector<std::int32_t> cells_;    // Open addressing, of indices into `entries_`.
  std::vector<Buffer<float>> blocks_;  // The rows of those that own their sums.
  std::size_t block_used_ = 0;
};

}  // namespace zch
