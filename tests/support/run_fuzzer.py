"""Fuzzes one of our parsers with atheris, guided by the coverage of zch's Python code."""

import argparse
import gc
import hashlib
import logging
import os
import random
import shutil
import sys
import traceback
import types
import warnings
from pathlib import Path

import atheris
from fuzz_corpus import SEPARATOR, read_corpus, write_corpus
from fuzz_targets import TARGETS

WORK = Path(__file__).parents[2] / "build" / "fuzz-inputs"
MOST_INPUT_BYTES = 2**16


def instrument():
    """Atheris's own hook on imports misses the modules of an editable install."""
    for function in [each for each in gc.get_objects() if type(each) is types.FunctionType]:
        is_ours = function.__globals__.get("__name__", "").startswith("zch")
        if is_ours and "<locals>" not in function.__code__.co_qualname:  # Those come with theirs.
            atheris.instrument_func(function)


def mutator_of(target):
    def mutate(data, most_bytes, seed):
        chance, parts = random.Random(seed), data.split(SEPARATOR)
        at, choice = chance.randrange(len(parts)), chance.random()
        if choice < 0.45:
            parts[at] = target.mutate(chance, parts, at)
        elif choice < 0.9:
            parts[at] = atheris.Mutate(parts[at], len(parts[at]) + 64)
        else:  # Drops or repeats some parts. A journal's entry is two.
            start, count = chance.randrange(len(parts)), chance.choice([1, 2, 2, 4])
            if choice < 0.95:
                del parts[at : at + count]
            else:
                parts[at:at] = parts[start : start + count]
        return SEPARATOR.join(parts)[:most_bytes]

    return mutate


def libfuzzer(target, *arguments):
    """Returns its status. It ends its process, and so runs in a child."""
    if (child := os.fork()) == 0:
        flags = [f"-max_len={MOST_INPUT_BYTES}", "-timeout=60", "-rss_limit_mb=4096"]
        try:
            atheris.Setup(
                [sys.argv[0], *flags, *map(str, arguments)],
                lambda data: target.run(data.split(SEPARATOR)),
                custom_mutator=mutator_of(target),
            )
            atheris.Fuzz()
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fuzz(name, seconds, keep):
    target, found = TARGETS[name], WORK / name
    if keep:
        shutil.rmtree(found, ignore_errors=True)
    found.mkdir(parents=True, exist_ok=True)
    for data in [*map(SEPARATOR.join, target.seeds()), *read_corpus(name).values()]:
        (found / hashlib.sha1(data).hexdigest()).write_bytes(data)
    flags = [f"-max_total_time={seconds}", f"-artifact_prefix={found}-", "-print_final_stats=1"]
    if keep:  # Only inputs that take a new branch, and not those that take one more often.
        flags.append("-use_counters=0")
    if libfuzzer(target, *flags, found):
        sys.exit(f"Run it again with: make fuzz-guided ARGS='{name} --replay THAT_FILE'")
    if keep:
        write_corpus(name, {path.name: path.read_bytes() for path in found.iterdir()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--keep", action="store_true", help="update tests/fuzz/corpus")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run just this input")
    options = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)  # Full tables reject IDs.
    logging.disable(logging.ERROR)  # Refusals and torn journals are logged.
    instrument()
    for name in options.targets or TARGETS:
        if options.replay:
            accepted = TARGETS[name].run(options.replay.read_bytes().split(SEPARATOR))
            print(f"{name}: {'accepted' if accepted else 'refused'}")
        else:
            fuzz(name, options.seconds, options.keep)


if __name__ == "__main__":
    main()
