#include "host/mapped_records.hpp"

#include <sys/mman.h>

#include <ranges>
#include <system_error>

#include "host/chunks.hpp"
#include "host/layout.hpp"
#include "host/memory.hpp"
#include "host/reduce.hpp"
#include "host/summary.hpp"

namespace zch {
namespace {

// So many searches take their steps in turns, so that their cache misses overlap.
constexpr std::size_t kSearches = 32;
constexpr std::size_t kIdsSum = summary::kChecksums, kWeightsSum = summary::kChecksums + 2,
                      kPendingSum = summary::kChecksums + 4;

std::size_t weight_bytes(const TableSpec& spec) { return spec.dim * (spec.is_bfloat16() ? 2 : 4); }

// Each run of `sizes[i]` IDs narrows down to its last that is at most `wanted[i]`, or its first.
void search(const Id** runs, std::int64_t* sizes, std::span<const Id> wanted) {
  for (auto longest = *std::max_element(sizes, sizes + wanted.size()); longest > 1;) {
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const std::int64_t half = sizes[i] / 2;
      runs[i] += half * (runs[i][half] <= wanted[i]);
      sizes[i] -= half;
      prefetch_line(runs[i] + sizes[i] / 2);
    }
    longest -= longest / 2;
  }
}

}  // namespace

void MappedRecords::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

const TableSpec& MappedRecords::spec_of(TableNumber table) const {
  const TableSpec* spec = schema_.find(table);
  if (!spec) throw std::invalid_argument("there is no such table");
  return *spec;
}

void MappedRecords::add_file(const FileInfo& file, std::span<const TableInfo> tables) {
  void* mapped = mmap(nullptr, file.bytes, PROT_READ, MAP_SHARED, file.descriptor, 0);
  if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  std::unique_ptr<std::byte, Unmap> owner(static_cast<std::byte*>(mapped), Unmap{file.bytes});
  const std::byte* data = files_.emplace_back(std::move(owner)).get();
  const auto integers = [data](std::size_t at) {
    return reinterpret_cast<const std::int64_t*>(data + at);
  };
  for (const TableInfo& info : tables) {
    std::vector<Layer>& layers = tables_[info.number].layers;
    if (layers.empty() || layers.back().number != file.layer) {
      layers.push_back({file.layer, file.buckets, std::vector<Part>(kBuckets / file.buckets)});
    }
    layers.back().parts.at(file.first_bucket / file.buckets) = {.file = files_.size() - 1,
                                                                .rows = info.rows,
                                                                .pending_lines = info.pending_lines,
                                                                .summary = integers(info.summary),
                                                                .ids = integers(info.ids),
                                                                .pending = integers(info.pending),
                                                                .weights = data + info.weights};
  }
}

MappedRecords::Run MappedRecords::Layer::run_of(std::uint32_t bucket) const {
  const Part& part = parts[bucket / buckets_per_file];
  if (!part.summary) return {&part};
  const std::size_t width = number == 0 ? summary::kWhole : summary::kWidth;
  const std::int64_t* line = part.summary + bucket % buckets_per_file * width;
  if (line == part.summary) return {&part, line, 0, line[0], 0, line[1]};
  const std::int64_t* before = line - width;
  return {&part, line, before[0], line[0], before[1], line[1]};
}

bool MappedRecords::Layer::hides(const Run& run, Id id) const {
  if (number == 0 || !run.line) return false;
  const auto id_at = [&](std::int64_t at) { return run.part->pending[at * chunks::kPendingWidth]; };
  const auto lines = std::views::iota(run.pending_start, run.pending_stop);
  return run.line[summary::kWhole] || std::ranges::binary_search(lines, id, {}, id_at);
}

void MappedRecords::verify(const Query& query, const Checksum& checksum) {
  const auto table = tables_.find(query.table);
  if (table == tables_.end()) return;
  for (const Id id : query.ids) {
    verify_bucket(query.table, table->second, bucket_of(id), query.rows ? kRows : kKeys, checksum);
  }
}

void MappedRecords::verify_bucket(TableNumber number, Table& table, std::uint32_t bucket,
                                  Checked wanted, const Checksum& checksum) {
  if (table.checked[bucket] >= wanted) return;
  for (const Layer& layer : table.layers) {
    const Run run = layer.run_of(bucket);
    if (!run.line) continue;
    const Part& part = *run.part;
    const auto is_sound = [&](const auto* column, std::int64_t width, std::int64_t start,
                              std::int64_t stop, std::int64_t end, std::size_t field) {
      if (start < 0 || start > stop || stop > end) return false;
      const auto bytes = std::as_bytes(std::span(column + start * width, column + stop * width));
      return (bytes.empty() ? 0 : checksum(bytes)) == static_cast<std::uint64_t>(run.line[field]);
    };
    const bool is_whole =
        is_sound(part.ids, 1, run.start, run.stop, part.rows, kIdsSum) &&
        is_sound(part.pending, chunks::kPendingWidth, run.pending_start, run.pending_stop,
                 part.pending_lines, kPendingSum) &&
        (wanted == kKeys || is_sound(part.weights, weight_bytes(spec_of(number)), run.start,
                                     run.stop, part.rows, kWeightsSum));
    if (!is_whole) throw Damage{part.file, number, bucket};
  }
  table.checked[bucket] = std::max(table.checked[bucket], wanted);
}

// For up to kSearches IDs. An ID without a row gets null.
void MappedRecords::find(const Table& table, const TableSpec& spec, std::span<const Id> ids,
                         RowPointer* rows) {
  bool is_settled[kSearches] = {};
  for (const Layer& layer : table.layers | std::views::reverse) {
    Run runs[kSearches];
    const Id* at[kSearches];
    std::int64_t sizes[kSearches];
    for (std::size_t i = 0; i < ids.size(); ++i) {
      runs[i] = is_settled[i] ? Run{} : layer.run_of(bucket_of(ids[i]));
      sizes[i] = runs[i].stop - runs[i].start;
      at[i] = sizes[i] ? runs[i].part->ids + runs[i].start : &ids[i];  // It must be readable.
    }
    search(at, sizes, ids);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (sizes[i] && *at[i] == ids[i]) {
        const Part& part = *runs[i].part;
        rows[i] = {part.weights + (at[i] - part.ids) * weight_bytes(spec), spec.is_bfloat16()};
      }
      is_settled[i] = is_settled[i] || rows[i] || layer.hides(runs[i], ids[i]);
    }
  }
}

void MappedRecords::read(std::span<const Query> queries, bool zero_missing) const {
  Layout layout;
  for (const Query& query : queries) layout.add(query.ids.size(), dim(query.table));
  layout.run(layout.rows(),
             [&](std::size_t q, std::size_t begin, std::size_t end, std::size_t dim) {
               const Query& query = queries[q];
               const TableSpec& spec = spec_of(query.table);
               const auto table = tables_.find(query.table);
               for (std::size_t first = begin - layout.starts[q]; begin < end; first += kSearches) {
                 const auto ids = query.ids.subspan(first, std::min(kSearches, end - begin));
                 begin += ids.size();
                 RowPointer rows[kSearches] = {};
                 if (table != tables_.end()) find(table->second, spec, ids, rows);
                 for (std::size_t i = 0; i < ids.size(); ++i) {
                   if (query.found) query.found[first + i] = bool(rows[i]);
                   if (query.rows && rows[i]) prefetch_row(rows[i], dim);
                 }
                 for (std::size_t i = 0; query.rows && i < ids.size(); ++i) {
                   float* out = query.rows + (first + i) * dim;
                   if (rows[i]) {
                     const float* row = rows[i].as_floats(out, dim);
                     if (row != out) copy_floats(out, row, dim);
                   } else if (zero_missing) {
                     std::fill_n(out, dim, 0.0f);
                   } else {
                     spec.initializer.fill(ids[i], out, dim);
                   }
                 }
               }
             });
}

std::vector<Id> MappedRecords::candidates(TableNumber number, std::uint32_t first_bucket,
                                          std::uint32_t stop_bucket, const Checksum& checksum) {
  std::vector<Id> ids;
  const auto table = tables_.find(number);
  if (table == tables_.end()) return ids;
  for (std::uint32_t bucket = first_bucket; bucket < std::min(stop_bucket, kBuckets); ++bucket) {
    verify_bucket(number, table->second, bucket, kKeys, checksum);
    for (const Layer& layer : table->second.layers) {
      const Run run = layer.run_of(bucket);
      if (run.line) ids.insert(ids.end(), run.part->ids + run.start, run.part->ids + run.stop);
    }
  }
  return ids;
}

}  // namespace zch
