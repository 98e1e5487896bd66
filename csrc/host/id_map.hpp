// One bucket's map from ID to slot.
//
// The map is an array of groups, each one cache line:
//
//     | 12 tags, a byte each | passed, filter: 2 bytes each | 12 slots, 4 bytes each |
//
// An ID's probe hash picks its home group and its tag; tag 0 marks a free cell, so no ID is
// reserved. One vector comparison finds the cells with the tag. The ID itself is only in its
// record, which settles the match: a hit costs two cache lines, and most misses one.
//
// An ID whose home is full goes to the next group with room. In each group that it skips, it adds
// one to `passed` and sets one bit of `filter`, chosen by its hash. A search ends at a group where
// its bit is clear. Erasing takes the counts back, and at zero clears the filter; otherwise a
// table that evicts would search further and further.
#pragma once

#include <bit>
#include <cstdint>

#include "common/hash.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace zch {

struct alignas(64) Group {
  static constexpr unsigned kCells = 12;

  std::uint8_t tags[kCells];
  std::uint16_t passed, filter;
  Slot slots[kCells];

  static unsigned filter_bit(std::uint64_t hash) { return (hash >> 8) & 15; }
  bool may_have_passed(std::uint64_t hash) const { return (filter >> filter_bit(hash)) & 1; }

  // Bit c is set if cell c has the tag.
  template <bool kVector = true>
  unsigned match(std::uint8_t tag) const {
    unsigned cells = 0;
    if constexpr (kVector) {
#if defined(__x86_64__)
      const __m128i line = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
      cells = _mm_movemask_epi8(_mm_cmpeq_epi8(line, _mm_set1_epi8(static_cast<char>(tag))));
#elif defined(__aarch64__)
      const uint8x16_t bits = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 0, 0, 0, 0};
      const uint8x16_t line = vld1q_u8(reinterpret_cast<const std::uint8_t*>(this));
      const uint8x16_t hits = vandq_u8(vceqq_u8(line, vdupq_n_u8(tag)), bits);
      cells = vaddv_u8(vget_low_u8(hits)) | (vaddv_u8(vget_high_u8(hits)) << 8);
#endif
    } else {
      for (unsigned c = 0; c < kCells; ++c) cells |= unsigned{tags[c] == tag} << c;
    }
    return cells & ((1u << kCells) - 1);
  }
};

// A view of groups that a GroupArena owns.
class IdMap {
 public:
  // Past four fifths full, probe chains grow quickly.
  static constexpr double kIdsPerGroup = 0.8 * Group::kCells;

  IdMap(Group* groups, std::uint32_t count) : groups_(groups), count_(count) {}

  static std::uint8_t tag_of(std::uint64_t hash) {
    const auto tag = static_cast<std::uint8_t>(hash);
    return tag + (tag == 0);
  }

  std::size_t capacity() const { return count_ * kIdsPerGroup; }
  const Group& home(std::uint64_t hash) const { return groups_[home_index(hash)]; }

  template <bool kVector = true, class Owns>
  Slot find(std::uint64_t hash, const Owns& owns) const {
    std::uint32_t at = home_index(hash);
    // The bound matters in a tiny map, where every group may have been passed.
    for (std::uint32_t left = count_; left > 0; --left, at = next(at)) {
      const Group& group = groups_[at];
      for (unsigned cells = group.match<kVector>(tag_of(hash)); cells; cells &= cells - 1) {
        const Slot slot = group.slots[std::countr_zero(cells)];
        if (owns(slot)) return slot;
      }
      if (!group.may_have_passed(hash)) break;
    }
    return kNoSlot;
  }

  // The ID is absent, and the map holds fewer than capacity().
  void insert(std::uint64_t hash, Slot slot) {
    for (std::uint32_t at = home_index(hash);; at = next(at)) {
      Group& group = groups_[at];
      if (const unsigned free = group.match(0)) {
        group.tags[std::countr_zero(free)] = tag_of(hash);
        group.slots[std::countr_zero(free)] = slot;
        return;
      }
      ++group.passed;
      group.filter |= 1 << Group::filter_bit(hash);
    }
  }

  // The ID is present.
  void erase(std::uint64_t hash, Slot slot) {
    for (std::uint32_t at = home_index(hash);; at = next(at)) {
      Group& group = groups_[at];
      for (unsigned cells = group.match(tag_of(hash)); cells; cells &= cells - 1) {
        if (group.slots[std::countr_zero(cells)] != slot) continue;
        group.tags[std::countr_zero(cells)] = 0;
        return;
      }
      if (--group.passed == 0) group.filter = 0;
    }
  }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const Group* group = groups_; group != groups_ + count_; ++group) {
      for (unsigned used = ~group->match(0) & 0xfff; used; used &= used - 1) {
        visit(group->slots[std::countr_zero(used)]);
      }
    }
  }

 private:
  std::uint32_t home_index(std::uint64_t hash) const { return ((hash >> 32) * count_) >> 32; }
  std::uint32_t next(std::uint32_t at) const { return at + 1 == count_ ? 0 : at + 1; }

  Group* groups_;
  std::uint32_t count_;
};

}  // namespace zch
