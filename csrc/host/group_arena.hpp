// The groups of all buckets' maps, in one array. From the heap they would lie on small pages,
// where nearly every probe misses the TLB, and leave holes as they grow.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "host/id_map.hpp"
#include "host/memory.hpp"

namespace zch {

class GroupArena {
 public:
  // Zeroed groups. `maps` are all that are in use; they may move. Throws std::bad_alloc.
  IdMap allocate(std::uint32_t count, std::span<IdMap> maps) {
    if (retired_ > end_ / 8 + kLeastRetired) compact(maps);
    if (end_ + count > groups_.capacity()) grow(end_ + count, maps);
    Group* first = groups_.data() + end_;
    std::fill_n(first, count, Group{});
    end_ += count;
    return IdMap(first, count);
  }

  void retire(const IdMap& map) { retired_ += map.groups().size(); }
  std::size_t bytes() const { return end_ * sizeof(Group); }

 private:
  static constexpr std::size_t kLeastRetired = 256;

  void grow(std::size_t count, std::span<IdMap> maps) {
    const auto before = reinterpret_cast<std::uintptr_t>(groups_.data());
    groups_.reserve(count);
    for (IdMap& map : maps) {
      if (map.groups().empty()) continue;
      const auto offset = reinterpret_cast<std::uintptr_t>(map.groups().data()) - before;
      map.moved_to(groups_.data() + offset / sizeof(Group));
    }
  }

  void compact(std::span<IdMap> maps) {
    std::vector<IdMap*> used;
    for (IdMap& map : maps) {
      if (!map.groups().empty()) used.push_back(&map);
    }
    std::ranges::sort(used, {}, [](const IdMap* map) { return map->groups().data(); });
    end_ = retired_ = 0;
    for (IdMap* map : used) {
      std::memmove(groups_.data() + end_, map->groups().data(), map->groups().size_bytes());
      map->moved_to(groups_.data() + end_);
      end_ += map->groups().size();
    }
  }

  PageArray<Group> groups_;
  std::size_t end_ = 0, retired_ = 0;
};

}  // namespace zch
