// The list of slots for a GPU's map loses none, even when it gets no memory.
#include <set>

#include "failing_allocations.hpp"
#include "harness.hpp"
#include "host/changed_slots.hpp"

namespace zch::test {
namespace {

void each_noted_slot_is_taken(bool without_memory) {
  Random random(without_memory);
  ChangedSlots changed;
  std::set<Slot> owed;
  for (int round = 0; round < 2000; ++round) {
    for (int notes = random.below(40); notes > 0; --notes) {
      const Slot slot = random.below(1 + round / 10);
      owed.insert(slot);
      fail_allocations(without_memory && random.below(4) == 0, false);
      changed.note(slot);
      stop_failing_allocations();
    }
    // Two threads of one kernel must never get the same slot.
    std::set<Slot> taken;
    bool are_distinct = true;
    const std::size_t most = random.below(60);
    changed.take(most, [&](Slot slot) { are_distinct &= taken.insert(slot).second; });
    CHECK(are_distinct && taken.size() <= most);
    CHECK(taken.size() == most || changed.size() == 0);
    for (const Slot slot : taken) owed.erase(slot);
    CHECK(owed.size() <= changed.size());
  }
}

}  // namespace

void test_changed_slots() {
  run("changed slots are all taken", [] { each_noted_slot_is_taken(false); });
  run("changed slots need no memory", [] { each_noted_slot_is_taken(true); });
}

}  // namespace zch::test
