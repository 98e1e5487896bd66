// The indexes of all tables of one shard. It hands out slots, and an engine keeps their rows.
// Const calls may overlap each other; the others need the index to themselves.
//
// A table costs nothing until its first write, and a call costs nothing for tables that it does
// not name, unless their records expire.
#pragma once

#include <memory>

#include "host/rows.hpp"
#include "host/schema.hpp"

namespace zch {

enum class StepKind { kUpdate = 1, kAssign = 2, kRemove = 3 };

// Bytes. The index is on the host, and the rows are on the engine's device, unless they spill.
// A cache of spilled rows is not counted, as it takes what is left.
struct Footprint {
  std::size_t index = 0, rows = 0, spilled = 0;

  void operator+=(const Footprint& more) {
    index += more.index, rows += more.rows, spilled += more.spilled;
  }
};

// A table that has been written to.
struct OpenTable {
  OpenTable(const TableSpec& spec, std::uint32_t first_bucket, std::uint32_t buckets,
            RowFormat format, RowHome home, std::shared_ptr<SpillCache> cache);

  // Freed slots count, as they are kept for new IDs until the index is compacted.
  Footprint footprint() const;
  // What so many more records add to that, at most.
  Footprint growth(std::size_t live, std::size_t pending) const;
  bool has_free_slots() const;
  // Whether so many slots are free that a compaction is worth its time.
  bool is_sparse() const;

  const TableSpec spec;
  std::int32_t ordinal = -1;     // Its place among the shard's open tables.
  std::int64_t last_change = 0;  // The last step that may have changed a counter.
  bool is_unsent = false;        // Whether the shard lists it among those with changed slots.
  Footprint counted;             // Its part of the shard's total.
  Rows rows;                     // Stays empty where the engine keeps the rows elsewhere.
  TableIndex index;
};

// A step that is checked. It is good until the index next changes.
struct StepPlan {
  struct Part {
    OpenTable* table;
    std::size_t segment;
    Plan plan;  // Unused in a removal.
    std::int64_t rejected = 0;
  };

  StepPlan() = default;
  StepPlan(StepPlan&&) = default;

  const Share* share;
  StepKind kind;
  std::int64_t step, clock;
  std::uint64_t stamp;
  std::vector<OpenTable*> tables;                  // By segment. One without IDs may be null.
  std::vector<Part> parts;                         // Of the tables that have IDs.
  std::vector<std::unique_ptr<OpenTable>> opened;  // They join the shard in `reserve`.
  Footprint growth;
  std::size_t working_set = 0;           // The bytes of spilled rows that must be in memory for it.
  std::optional<std::size_t> overflow;   // The position of an ID that an assignment cannot fit.
  std::optional<std::size_t> too_large;  // A table that would have more slots than there can be.

  std::vector<std::uint32_t> ones;  // The counts of an assignment.

  // With a SpillCache: what keeps the step's rows in it, and where the commit finds each ID's.
  std::shared_ptr<SpillCache::Hold> hold;
  Buffer<float*> cached_rows;

  // What the commit gives: per ID, its slot or kNoSlot, and its Outcome.
  Buffer<Slot> slots;
  Buffer<std::uint8_t> outcomes;
  std::vector<std::int32_t> changed;  // The ordinals of the tables whose records changed.
};

class ShardIndex {
 public:
  ShardIndex(std::uint32_t first_bucket, std::uint32_t buckets, RowFormat format,
             RowHome home = RowHome::kHost, std::shared_ptr<SpillCache> cache = nullptr);
  ShardIndex(const ShardIndex&) = delete;

  // A later schema has all tables of the earlier one.
  void declare(std::shared_ptr<const Schema> schema) { schema_ = std::move(schema); }
  RowFormat format() const { return format_; }
  SpillCache* cache() const { return cache_.get(); }
  // No other index, and no other state of this one, has the same.
  std::uint64_t stamp() const { return stamp_; }
  Footprint footprint() const { return footprint_; }
  std::span<const std::unique_ptr<OpenTable>> open_tables() const { return tables_; }

  // For each of the share's tables, the open one or null. This and all calls that take a share
  // throw std::invalid_argument if one is not declared with that dim.
  std::vector<OpenTable*> resolve(const Share& share) const;
  const TableSpec& spec_of(TableNumber number) const;
  // Fills the share's slots, and returns what `resolve` does.
  std::vector<OpenTable*> find(Share& share) const;
  // Writes the initial vectors of the share's IDs at `positions`, which ascend, end to end.
  Buffer<float> initial_vectors(const Share& share, std::span<const std::int32_t> positions) const;
  // The same, for positions in tables of one dim. It needs no memory.
  void fill_initial(const Share& share, std::span<const std::int32_t> positions,
                    std::span<float> out) const;

  // The share's IDs are distinct, and it outlasts the plan. `counts` are those of the commit, or
  // null if none of them is zero. Neither call changes a record.
  StepPlan plan(const Share& share, StepKind kind, std::int64_t step, std::int64_t clock,
                const std::uint32_t* counts = nullptr) const;
  void reserve(StepPlan& plan);
  // It cannot fail. Only an update has `counts`. Records last changed by step `watched` are listed
  // as they change.
  void commit(StepPlan& plan, const std::uint32_t* counts, std::optional<std::int64_t> watched);

  // For loading. `recount` must follow each change that is made to the table's index directly.
  OpenTable& open(TableNumber number);
  void recount(OpenTable& table);

  // Whether a table may have become sparse since `compactable` last ran.
  bool wants_compaction() const { return wants_compaction_; }
  // The ordinals of the sparse tables, or with `all` of those that have any free slot.
  std::vector<std::int32_t> compactable(bool all);
  // TableIndex::shed, for all tables.
  void shed(std::int64_t step);
  // For a GPU's map: those of TableIndex, over all tables.
  std::size_t changed_slots() const;
  std::size_t take_changed_slots(std::span<SlotChange> out) noexcept;

 private:
  std::unique_ptr<OpenTable> new_table(TableNumber number) const;
  void adopt(std::unique_ptr<OpenTable> table);
  void expire_others(StepPlan& plan, std::optional<std::int64_t> watched);
  void count(OpenTable& table);

  std::uint32_t first_bucket_, buckets_;
  RowFormat format_;
  RowHome home_;
  std::shared_ptr<SpillCache> cache_;
  bool wants_compaction_ = false;
  std::shared_ptr<const Schema> schema_;
  std::vector<std::unique_ptr<OpenTable>> tables_;  // By ordinal.
  std::unordered_map<TableNumber, OpenTable*> by_number_;
  std::vector<OpenTable*> unsent_;  // Those with changed slots. It has room for all.
  // By ordinal, and the least of them: no record expires before this clock.
  std::vector<std::int64_t> expiries_;
  std::int64_t next_expiry_ = INT64_MAX;
  Footprint footprint_;
  std::uint64_t stamp_;
};

}  // namespace zch
