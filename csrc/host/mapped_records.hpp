// Finds IDs in a checkpoint's files where they lie, mapped into memory. See docs/formats.md.
//
// A file has each table's records by bucket and then by ID, and says where each bucket ends. So a
// binary search finds an ID, and no index is built. The newest layer that knows an ID decides.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "common/row_pointer.hpp"
#include "host/schema.hpp"

namespace zch {

// Once the files are added, `read` may overlap all calls, and `verify` all but itself.
class MappedRecords {
 public:
  struct FileInfo {
    int descriptor;  // It may be closed afterwards.
    std::size_t bytes;
    std::size_t layer;  // 0 for the base, and then the deltas in order.
    std::uint32_t first_bucket, buckets;
  };
  // One table's sizes in a file, and where its tensors begin. They lie within the file.
  struct TableInfo {
    TableNumber number;
    std::int64_t rows, pending_lines;
    std::size_t summary, ids, pending, weights;
  };
  // One table's part of a call. `rows` and `found` have room for each ID's, or are null.
  struct Query {
    TableNumber table;
    std::span<const Id> ids;
    float* rows;
    bool* found;
  };
  // What `verify` throws. Files count in the order in which they were added.
  struct Damage {
    std::size_t file;
    TableNumber table;
    std::uint32_t bucket;
  };
  using Checksum = std::function<std::uint64_t(std::span<const std::byte>)>;

  explicit MappedRecords(const Schema& schema) : schema_(schema) {}
  MappedRecords(const MappedRecords&) = delete;

  // Layer by layer. Throws std::system_error if the file cannot be mapped.
  void add_file(const FileInfo& file, std::span<const TableInfo> tables);

  // Checks what the query will read, unless that has been checked: whole buckets, in all layers.
  void verify(const Query& query, const Checksum& checksum);
  // The queries are verified. An ID without a row reads its initial vector, or zeros.
  void read(std::span<const Query> queries, bool zero_missing) const;
  // The IDs that have a row in any layer, though a later one may have removed it. It verifies them.
  std::vector<Id> candidates(TableNumber table, std::uint32_t first_bucket,
                             std::uint32_t stop_bucket, const Checksum& checksum);

  std::size_t dim(TableNumber table) const { return spec_of(table).dim; }

 private:
  enum Checked : std::uint8_t { kNothing, kKeys, kRows };

  // One table in one file. Without a summary, the file lacks the table.
  struct Part {
    std::size_t file = 0;
    std::int64_t rows = 0, pending_lines = 0;
    const std::int64_t *summary = nullptr, *ids = nullptr, *pending = nullptr;
    const std::byte* weights = nullptr;
  };
  // One bucket of a part.
  struct Run {
    const Part* part;
    const std::int64_t* line = nullptr;  // Of the summary.
    std::int64_t start = 0, stop = 0, pending_start = 0, pending_stop = 0;
  };
  struct Layer {
    std::size_t number;
    std::uint32_t buckets_per_file;
    std::vector<Part> parts;  // By rank.

    Run run_of(std::uint32_t bucket) const;
    // Whether an ID that has no row here has lost the one that an earlier layer gave it.
    bool hides(const Run& run, Id id) const;
  };
  struct Table {
    std::vector<Layer> layers;  // Only those that have it.
    std::array<Checked, kBuckets> checked{};
  };
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* data) const;
  };

  const TableSpec& spec_of(TableNumber table) const;
  void verify_bucket(TableNumber number, Table& table, std::uint32_t bucket, Checked wanted,
                     const Checksum& checksum);
  static void find(const Table& table, const TableSpec& spec, std::span<const Id> ids,
                   RowPointer* rows);

  const Schema& schema_;
  std::vector<std::unique_ptr<std::byte, Unmap>> files_;
  std::unordered_map<TableNumber, Table> tables_;
};

}  // namespace zch
