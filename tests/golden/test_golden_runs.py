"""No change may alter a bit of what a release computed. `digests.json` is from the first."""

import json
from pathlib import Path

import pytest
from golden_runs import RUNS, TABLES, hash_of, hash_of_slots, hash_of_team

import zch

GOLDEN = json.loads(Path(__file__).with_name("digests.json").read_text())


def named(prefix):
    return [name.removeprefix(prefix) for name in GOLDEN if name.startswith(prefix)]


@pytest.mark.parametrize("world_size", [1, 6])
@pytest.mark.parametrize("name", RUNS)
def test_embedded(name, world_size):
    assert hash_of(name, zch.Store(TABLES, seed=11, world_size=world_size)) == GOLDEN[name]


@pytest.mark.parametrize("name", ["own clock", "assign and remove", "saves", "clipped"])
def test_on_workers(name, start_workers):
    with zch.connect(start_workers(2).addresses, TABLES, seed=11) as store:
        assert hash_of(name, store) == GOLDEN[name]


@pytest.mark.parametrize("name", named("bfloat16 wire: "))
def test_the_bfloat16_wire(name, start_workers):
    with zch.connect(start_workers(2).addresses, TABLES, seed=11, wire_dtype="bfloat16") as store:
        assert hash_of(name, store) == GOLDEN[f"bfloat16 wire: {name}"]


def test_several_trainers(start_workers):
    assert hash_of_team(start_workers(2).addresses) == GOLDEN["team"]


@pytest.mark.parametrize("eviction", ["lru", "lfu", None])
def test_managed_slots(eviction):
    assert hash_of_slots(eviction) == GOLDEN[f"slots: {eviction}"]
