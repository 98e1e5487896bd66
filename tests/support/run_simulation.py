"""Runs seeds of the simulation, and counts the faults that they met. `make simulate` calls it."""

import argparse
import collections
import gc
import sys
import time

from simulator import patches


def seeds_of(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=seeds_of, nargs="*", help="as 17, or 0:10000 (the default)")
    parser.add_argument("--trace", action="store_true", help="show every call and fault")
    parser.add_argument("--each", action="store_true", help="show each seed's end and fingerprint")
    options = parser.parse_args()
    seeds = [seed for some in options.seeds or [range(10_000)] for seed in some]

    patches.install()
    from simulator.scenario import EVENTS, simulate

    gc.freeze()  # Each run ends with a collection, which need not visit the modules.
    met, endings = collections.Counter(dict.fromkeys(EVENTS, 0)), collections.Counter()
    for outcome in map(simulate, seeds):
        met.update(outcome.met)
        endings[outcome.ending] += 1
        if options.trace:
            print(*outcome.trace, sep="\n")
        if options.each:
            print(f"seed {outcome.seed} ended on {outcome.ending}: {outcome.fingerprint}")
        if outcome.failure:
            print(f"{outcome.failure}seed {outcome.seed} FAILED; to replay it:", end=" ")
            print(f"make simulate ARGS='{outcome.seed} --trace'\n", flush=True)
    for event, count in sorted(met.items()):
        print(f"{count:8,} {event}")
    for ending, count in endings.most_common():
        print(f"{count:,} of {len(seeds):,} seeds ended on {ending}")
    print(f"in {time.process_time():.0f} s of CPU")
    return bool(endings["failure"])


if __name__ == "__main__":
    sys.exit(main())
