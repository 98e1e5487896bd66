// Makes chosen allocations fail, by standing in for `operator new`, `mmap` and `mremap`. The C++
// tests link it in, and the Python tests preload it, so the core itself has no hook.
#pragma once

#include <cstdint>

extern "C" {

// From now on, counts allocations from 1, and fails the `nth`. With `for_good`, all later ones fail
// too. An `nth` of 0 fails none.
void fail_allocations(long nth, bool for_good);
// Stops that. Returns how many allocations were asked for meanwhile.
long stop_failing_allocations();
// Leaves alone those that code outside these addresses asks for.
void fail_only_within(std::uintptr_t start, std::uintptr_t end);
}
