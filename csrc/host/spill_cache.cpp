#include "host/spill_cache.hpp"

#include <cstring>

#include "common/extents.hpp"

namespace zch {
namespace {

constexpr std::size_t kSlotsAhead = 64;
// Rows leave at least so many bytes at a time, so that their writes fill the disk's queue.
constexpr std::size_t kLeastTurnBytes = 64 << 10;
constexpr std::uint64_t kNoOffset = UINT64_MAX;
constexpr std::uint32_t kNoTable = UINT32_MAX;

// What is known of a slot.
struct [[gnu::packed]] Mark {
  RowRing::Place place;        // Zero unless its row is in the ring.
  std::uint8_t uses : 2;       // So many more times it goes round.
  std::uint8_t is_dirty : 1;   // The file lacks this version.
  std::uint8_t is_wanted : 1;  // By the step that is making room.

  void use() { uses += uses < 3; }
  bool stays() const { return uses > 0 || is_wanted; }
};
static_assert(sizeof(Mark) == SpillCache::kBytesPerSlot);

// An entry of the ring is this, and then the row. One whose slot is gone has only its size.
struct Header {
  std::uint32_t table, slot_or_size;
};

Header& header_at(char* entry) { return *reinterpret_cast<Header*>(entry); }
float* row_at(char* entry) { return reinterpret_cast<float*>(entry + sizeof(Header)); }

}  // namespace

struct SpillCache::Table {
  std::uint32_t number;
  std::size_t words, entry_bytes, slots = 0, index_bytes = 0;
  PageArray<Mark> marks;
  // Where the file has each extent of slots. One gets its space when its first row goes there.
  struct Extent {
    std::uint64_t offset = kNoOffset, bytes = 0;
  };
  std::vector<Extent> extents;
  Figures figures;
};

namespace {

// Calls visit(table, slot, its mark, its line).
template <class Visit>
void for_slots(const SpillCache::Part& part, const Visit& visit) {
  Mark* marks = part.table->marks.data();
  const std::span<const Slot> slots = part.slots;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (i + kSlotsAhead < slots.size() && slots[i + kSlotsAhead] != kNoSlot) {
      prefetch_line(marks + slots[i + kSlotsAhead]);
    }
    if (slots[i] != kNoSlot) visit(*part.table, slots[i], marks[slots[i]], part.first_line + i);
  }
}

template <class Visit>
void for_slots(std::span<const SpillCache::Part> parts, const Visit& visit) {
  for (const SpillCache::Part& part : parts) for_slots(part, visit);
}

std::size_t within_extent(Slot slot) { return slot & ((std::size_t{1} << extent_shift(slot)) - 1); }

}  // namespace

SpillCache::SpillCache(int descriptor, std::string directory, std::size_t limit)
    : limit_(limit), file_(descriptor, std::move(directory)), ring_(limit) {}

SpillCache::~SpillCache() { close(); }

// A child has the same file, so each would overwrite the other's rows.
std::unique_lock<std::mutex> SpillCache::lock() {
  if (is_in_a_fork()) file_.fail("belongs to the process that made the store, not to a fork of it");
  std::unique_lock held(mutex_);
  if (is_closed_) file_.fail("is gone, as the store is closed");
  return held;
}

void SpillCache::close() noexcept {
  if (is_in_a_fork()) return;
  const std::lock_guard held(mutex_);
  is_closed_ = true;
  file_.discard();
}

SpillCache::Table* SpillCache::add(std::size_t words) {
  const auto held = lock();
  while (first_gap_ < tables_.size() && tables_[first_gap_]) ++first_gap_;
  if (first_gap_ == tables_.size()) tables_.emplace_back();
  Table& table = *(tables_[first_gap_] = std::make_unique<Table>());
  table.number = first_gap_, table.words = words;
  table.entry_bytes = ring_.entry_size(sizeof(Header) + 4 * words);
  return &table;
}

void SpillCache::remove(Table* table) noexcept {
  if (is_in_a_fork()) return;
  count_index(*table, 0);
  const std::lock_guard held(mutex_);
  if (!is_closed_) forget_from(*table, 0);
  first_gap_ = std::min<std::size_t>(first_gap_, table->number);
  tables_[table->number].reset();
}

void SpillCache::reserve(Table& table, std::size_t slots) {
  const auto held = lock();
  if (slots <= table.slots) return;
  table.marks.reserve(slots);
  table.extents.resize(extent_of(slots - 1) + 1);
  table.slots = slots;
}

void SpillCache::shrink(Table& table, std::size_t slots) noexcept {
  if (is_in_a_fork()) return;
  const std::lock_guard held(mutex_);
  if (slots < table.slots) forget_from(table, slots);
}

void SpillCache::forget_from(Table& table, std::size_t first) noexcept {
  for (std::size_t slot = first; slot < table.slots; ++slot) {
    if (const RowRing::Place place = std::exchange(table.marks[slot], {}).place) {
      header_at(ring_.at(place)) = {kNoTable, std::uint32_t(table.entry_bytes)};
      table.figures.cached_bytes -= table.entry_bytes;
    }
  }
  table.marks.shrink(table.slots = first);
  const std::size_t kept = first == 0 ? 0 : extent_of(first - 1) + 1;
  for (; table.extents.size() > kept; table.extents.pop_back()) {
    const auto [offset, bytes] = table.extents.back();
    if (offset != kNoOffset) file_.release(offset, bytes);
    table.figures.spilled_bytes -= bytes;
  }
}

SpillCache::Figures SpillCache::figures(const Table& table) {
  const auto held = lock();
  return table.figures;
}

std::size_t SpillCache::entry_bytes(const Table& table) { return table.entry_bytes; }

std::size_t SpillCache::used_bytes() {
  const auto held = lock();
  return ring_.used();
}

void SpillCache::count_index(Table& table, std::size_t bytes) noexcept {
  index_bytes_ += bytes - std::exchange(table.index_bytes, bytes);
}

float* SpillCache::cached(const Table& table, Slot slot) const {
  const RowRing::Place place = table.marks[slot].place;
  return place ? row_at(ring_.at(place)) : nullptr;
}

// Returns the row's room in the ring, which has space for it.
float* SpillCache::admit(Table& table, Slot slot) {
  if (float* row = cached(table, slot)) return row;
  const RowRing::Place place = ring_.push(table.entry_bytes);
  header_at(ring_.at(place)) = {table.number, std::uint32_t(slot)};
  table.marks[slot] = {place, 0, false, false};
  table.figures.cached_bytes += table.entry_bytes;
  return row_at(ring_.at(place));
}

std::shared_ptr<SpillCache::Hold> SpillCache::new_hold() {
  is_held();  // It drops those that have ended.
  const auto hold = std::make_shared<Hold>();
  holds_.push_back(hold);
  return hold;
}

bool SpillCache::is_held() {
  std::erase_if(holds_, [](const auto& hold) { return hold.expired(); });
  return !holds_.empty();
}

std::size_t SpillCache::capacity() const {
  const std::size_t others = index_bytes_ + lent_bytes_ + ring_.overhead();
  return std::min(limit_ - std::min(limit_, others), ring_.capacity());
}

std::size_t SpillCache::taken() const {
  std::size_t bytes = ring_.used();
  for (const auto& each : holds_) {
    if (const auto hold = each.lock()) bytes += hold->promised_bytes;
  }
  return bytes;
}

// What must leave for so many more bytes to fit.
std::size_t SpillCache::lacking(std::size_t bytes) const {
  const std::size_t most = capacity();
  return std::max(taken() + bytes, most) - most;
}

// As far as the wanted rows allow. No one has a hold.
void SpillCache::make_room(std::size_t bytes) {
  is_starved_ = false;
  // After so many rounds of the ring, only wanted rows are left.
  for (int round = 0; round < 4 && lacking(bytes) > 0; ++round) {
    turn(std::max(lacking(bytes), std::min(kLeastTurnBytes, capacity() / 64)));
  }
}

// Frees so many bytes, or else goes round once. All writes come before the first change.
void SpillCache::turn(std::size_t bytes) {
  std::vector<Miss> dirty;
  RowRing::Position stop = ring_.tail();
  for (std::size_t freed = 0; freed < bytes && stop < ring_.head();) {
    char* entry = ring_.at(ring_.place_of(stop));
    const auto [number, slot] = header_at(entry);
    Table* table = number == kNoTable ? nullptr : tables_[number].get();
    const Mark mark = table ? table->marks[slot] : Mark{};
    const std::size_t size = table ? table->entry_bytes : slot;
    if (mark.is_dirty && !mark.stays()) dirty.push_back({table, Slot(slot), row_at(entry)});
    stop += size, freed += mark.stays() ? 0 : size;
  }
  write_file(dirty);

  while (ring_.tail() < stop) {
    char* entry = ring_.at(ring_.place_of(ring_.tail()));
    const auto [number, slot] = header_at(entry);
    if (number == kNoTable) {
      ring_.pop(slot);
      continue;
    }
    Table& table = *tables_[number];
    if (Mark& mark = table.marks[slot]; mark.stays()) {
      mark.uses -= mark.uses > 0;
      mark.place = ring_.push(table.entry_bytes);
      std::memcpy(ring_.at(mark.place), entry, table.entry_bytes);
    } else {
      mark = {};
      table.figures.cached_bytes -= table.entry_bytes;
    }
    ring_.pop(table.entry_bytes);
  }
}

void SpillCache::read_file(std::span<const Miss> misses) {
  const Buffer<SpillFile::Transfer> rows(misses.size());
  std::ranges::transform(misses, rows.begin(), [&](const Miss& miss) {
    const std::uint64_t start = miss.table->extents[extent_of(miss.slot)].offset;
    if (start == kNoOffset) throw std::logic_error("a row was read before it was written");
    const std::size_t bytes = 4 * miss.table->words;
    const auto offset = SpillFile::offset_of(within_extent(miss.slot), bytes, file_.sector());
    return SpillFile::Transfer{start + offset, miss.row, bytes};
  });
  file_.read(rows);
}

// Returns the offset of the slot's extent, which it allocates if need be.
std::uint64_t SpillCache::extent_for(Table& table, std::size_t slot) {
  Table::Extent& extent = table.extents[extent_of(slot)];
  if (extent.offset == kNoOffset) {
    const std::size_t slots = std::size_t{1} << extent_shift(slot);
    const std::uint64_t size = SpillFile::size_of(slots, 4 * table.words, file_.sector());
    extent = {file_.allocate(size), size};
    table.figures.spilled_bytes += size;
  }
  return extent.offset;
}

void SpillCache::reserve_file() {
  const auto held = lock();
  for (const auto& table : tables_) {
    for (std::size_t slot = 0; table && slot < table->slots; slot = extent_capacity(slot + 1)) {
      extent_for(*table, slot);
    }
  }
}

void SpillCache::write_file(std::span<const Miss> misses) {
  const Buffer<SpillFile::Transfer> rows(misses.size());
  std::ranges::transform(misses, rows.begin(), [&](const Miss& miss) {
    const std::size_t bytes = 4 * miss.table->words;
    const auto offset = SpillFile::offset_of(within_extent(miss.slot), bytes, file_.sector());
    return SpillFile::Transfer{extent_for(*miss.table, miss.slot) + offset, miss.row, bytes};
  });
  file_.write(rows);
}

SpillCache::Found SpillCache::find(std::span<const Part> parts, float** rows) {
  const auto held = lock();
  std::size_t missing_bytes = 0, words = 0;
  for (const Part& part : parts) {
    std::size_t hits = 0, misses = 0;
    for_slots(part, [&, rows, places = ring_.places()](Table&, Slot, Mark& mark, std::size_t line) {
      rows[line] = mark.place ? row_at(places[mark.place]) : nullptr;
      mark.place ? (mark.use(), ++hits) : ++misses;
    });
    part.table->figures.hits += hits, part.table->figures.misses += misses;
    missing_bytes += misses * part.table->entry_bytes;
    words += hits * part.weight_words + misses * part.table->words;
  }
  if (missing_bytes == 0 && !(is_starved_ && is_held())) return {new_hold(), {}};

  // Beside the wait for the disk, a copy costs little, and it leaves the ring free to turn.
  Found found{nullptr, Buffer<float>(words)};
  std::vector<Miss> misses;
  float* copy = found.copies.data();
  for (const Part& part : parts) {
    for_slots(part, [&](Table& table, Slot slot, Mark&, std::size_t line) {
      const float* row = std::exchange(rows[line], copy);
      row ? void(std::memcpy(copy, row, 4 * part.weight_words))
          : misses.push_back({&table, slot, copy});
      copy += row ? part.weight_words : table.words;
    });
  }
  read_file(misses);
  keep(misses, missing_bytes);
  return found;
}

// Takes in a lookup's misses, if room can be made for them.
void SpillCache::keep(std::span<const Miss> misses, std::size_t bytes) {
  if (bytes == 0 || bytes > capacity()) return;
  try {
    if (!is_held()) make_room(bytes);
  } catch (const SpillError&) {  // Lookups go on beside a full disk. The next step will report it.
    return;
  }
  if (lacking(bytes) > 0) return void(is_starved_ = true);
  for (const auto [table, slot, row] : misses) {
    std::memcpy(admit(*table, slot), row, 4 * table->words);
  }
}

std::shared_ptr<SpillCache::Hold> SpillCache::prepare(std::span<const Part> parts,
                                                      std::size_t new_bytes,
                                                      std::size_t index_growth, bool is_a_use,
                                                      float** rows) {
  const auto held = lock();
  for (const auto& each : std::exchange(holds_, {})) {
    if (const auto hold = each.lock()) hold->is_revoked = true;
  }
  is_starved_ = false;
  // A row counts as changed from here on. If the step is aborted, that costs one write.
  const auto point = [rows, places = ring_.places()](Table&, Slot, Mark& mark, std::size_t line) {
    rows[line] = row_at(places[mark.place]);
    mark.is_dirty = true;
  };
  std::vector<Miss> misses;
  for_slots(parts, [&, point, is_a_use](Table& table, Slot slot, Mark& mark, std::size_t line) {
    if (!mark.place) return misses.push_back({&table, slot, nullptr});
    if (is_a_use) mark.use();
    point(table, slot, mark, line);
  });
  if (!misses.empty() || lacking(new_bytes + index_growth) > 0) {
    bring_in(parts, misses, new_bytes, index_growth);
    for_slots(parts, point);
  }
  const auto hold = new_hold();
  hold->promised_bytes = new_bytes + index_growth;
  return hold;
}

// The rows of the parts that are in the ring stay there, but may move.
void SpillCache::bring_in(std::span<const Part> parts, std::span<Miss> misses,
                          std::size_t new_bytes, std::size_t index_growth) {
  std::size_t bytes = new_bytes, words = 0;
  for (const Miss& miss : misses) bytes += miss.table->entry_bytes, words += miss.table->words;
  const Buffer<float> copies(words);
  float* copy = copies.data();
  for (Miss& miss : misses) miss.row = std::exchange(copy, copy + miss.table->words);
  read_file(misses);

  const auto want = [&](bool is_wanted) {
    for_slots(parts, [=](Table&, Slot, Mark& mark, std::size_t) { mark.is_wanted = is_wanted; });
  };
  want(true);
  try {
    make_room(bytes + index_growth);
  } catch (...) {
    want(false);
    throw;
  }
  want(false);
  // A step may take what is lent to others. The engine has checked that it fits the limit, unless
  // it comes from a journal.
  if (ring_.used() + bytes > ring_.capacity()) {
    file_.fail("has too small a cache for a step's " + std::to_string(ring_.used() + bytes) +
               " bytes of rows; raise --max-memory");
  }
  for (const auto [table, slot, row] : misses) {
    std::memcpy(admit(*table, slot), row, 4 * table->words);
  }
}

void SpillCache::place(const Part& part, const std::uint8_t* are_new, float** rows) noexcept {
  const std::lock_guard held(mutex_);
  for (std::size_t i = 0, line = part.first_line; i < part.slots.size(); ++i, ++line) {
    if (!are_new[line]) continue;
    rows[line] = admit(*part.table, part.slots[i]);
    part.table->marks[part.slots[i]].is_dirty = true;
  }
}

void SpillCache::read(Table& table, std::span<const Slot> slots, float* rows) {
  const auto held = lock();
  std::vector<Miss> misses;
  for (std::size_t i = 0; i < slots.size(); ++i, rows += table.words) {
    const float* row = cached(table, slots[i]);
    row ? void(std::memcpy(rows, row, 4 * table.words))
        : misses.push_back({&table, slots[i], rows});
  }
  read_file(misses);
}

void SpillCache::write(Table& table, std::span<const Slot> slots, const float* rows) {
  const auto held = lock();
  if (!is_held()) make_room(0);  // A load makes the index grow.
  // What the ring has no room for goes to the file first, as only that can fail.
  std::size_t room = capacity();
  room -= std::min(room, taken());
  std::vector<Miss> kept, passed_on;
  for (std::size_t i = 0; i < slots.size(); ++i) {
    const std::size_t bytes = cached(table, slots[i]) ? 0 : table.entry_bytes;
    const Miss row{&table, slots[i], const_cast<float*>(rows) + i * table.words};
    (bytes <= room ? kept : passed_on).push_back(row);
    if (bytes <= room) room -= bytes;
  }
  write_file(passed_on);
  for (const auto [_, slot, row] : kept) {
    std::memcpy(admit(table, slot), row, 4 * table.words);
    table.marks[slot].is_dirty = true;
  }
}

}  // namespace zch
