"""Runs many rounds, and counts the faults that they met. `make chaos` calls it."""

import argparse
import collections
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from chaos_plan import plan_of
from chaos_round import check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=range(200), help="one per round")
    seeds = parser.parse_args().seeds
    tally, failed, began = collections.Counter(), [], time.monotonic()
    for seed in seeds:
        plan, folder = plan_of(seed), Path(tempfile.mkdtemp(prefix=f"zch-chaos-{seed}-"))
        try:
            check(plan, folder)
        except Exception:
            traceback.print_exc()
            failed.append(seed)
            print(f"seed {seed} FAILED; its logs and journals are in {folder}", flush=True)
        else:
            tally.update(fault.kind for fault in plan.faults)
            shutil.rmtree(folder)
            print(f"seed {seed} passed at {time.monotonic() - began:.0f} s", flush=True)
    for kind, count in sorted(tally.items()):
        print(f"{count:6} {kind}")
    kills = sum(count for kind, count in tally.items() if kind.startswith("kill"))
    print(
        f"{len(seeds) - len(failed)} of {len(seeds)} rounds ended with the reference "
        f"digest, after {kills} kills and {tally.total() - kills} network faults"
    )
    for seed in failed:
        print(f"to repeat: make chaos ARGS={seed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
