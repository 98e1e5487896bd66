"""Replays what the coverage-guided fuzzer has kept. It needs no fuzzer."""

import pytest
from fuzz_corpus import SEPARATOR, read_corpus
from fuzz_targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Full tables reject IDs.


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_are_accepted(name):
    """Or the fuzzing would end at the parser's first check."""
    seeds = TARGETS[name].seeds()
    assert seeds and all(map(TARGETS[name].run, seeds))


@pytest.mark.parametrize("name", TARGETS)
def test_the_corpus(name):
    accepted = set()
    for member, data in read_corpus(name).items():
        try:
            accepted.add(TARGETS[name].run(data.split(SEPARATOR)))
        except Exception as error:
            error.add_note(f"The input is {member} in tests/fuzz/corpus/{name}.tar.xz")
            raise
    assert accepted == {False, True}, "the corpus no longer fits the format; fuzz with --keep"
