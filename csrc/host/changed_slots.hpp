// The slots whose ID has come, gone or changed, until a GPU's copy of the index has heard of them.
#pragma once

#include <algorithm>
#include <new>
#include <vector>

#include "common/hash.hpp"

namespace zch {

class ChangedSlots {
 public:
  std::size_t size() const { return all_below_ + listed_.size(); }

  void note_all_below(std::size_t end) { all_below_ = std::max<std::size_t>(all_below_, end); }

  // It cannot fail. Where a list would be too long, or gets no memory, a range stands for it.
  void note(Slot slot) noexcept {
    if (std::size_t(slot) < all_below_) return;
    end_ = std::max(end_, slot + 1);
    try {
      if (listed_.size() < 2 * std::size_t(end_)) return listed_.push_back(slot);
    } catch (const std::bad_alloc&) {
    }
    note_all_below(end_);
    forget_list();
  }

  // Calls visit(slot) on up to `most` distinct ones, and forgets them.
  template <class Visit>
  void take(std::size_t most, const Visit& visit) noexcept {
    if (!std::ranges::is_sorted(listed_)) std::ranges::sort(listed_);
    listed_.erase(std::unique(listed_.begin(), listed_.end()), listed_.end());
    for (; most > 0 && !listed_.empty() && std::size_t(listed_.back()) >= all_below_; --most) {
      visit(listed_.back());
      listed_.pop_back();
    }
    if (listed_.empty() || std::size_t(listed_.back()) < all_below_) forget_list();
    for (; most > 0 && all_below_ > 0; --most) visit(Slot(--all_below_));
  }

 private:
  void forget_list() noexcept { listed_ = std::vector<Slot>(); }

  std::vector<Slot> listed_;
  std::size_t all_below_ = 0;
  Slot end_ = 0;  // Above every slot that was ever listed.
};

}  // namespace zch
