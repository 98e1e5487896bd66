"""Every RPC, with damaged requests: a clear refusal or a success, and a shard that still works."""

import contextlib
import random
from pathlib import Path

import pytest
from fuzz_requests import check_call
from fuzz_support import refusal_of, run_rounds, trained_store
from mutations import mutate_message
from request_samples import (
    METHODS,
    Worker,
)

import zch
from zch.checkpoint.reader import open_checkpoint
from zch.core.routing import buckets_of_rank

# These have most of the fields, and so get more rounds.
RICH = {"Open": 2, "Lookup": 2, "Prepare": 3, "PrepareBulk": 2, "PrepareRestore": 4, "Receive": 4}
RICH |= {"LookupBatch": 2, "PrepareBatch": 5, "MeasureBatch": 2}


@pytest.fixture(scope="module")
def new_worker(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz")
    trained_store(path)
    with open_checkpoint(path) as checkpoint:
        chunks = list(checkpoint.chunks(buckets_of_rank(0, 2)))
    return lambda name: contextlib.closing(Worker(checkpoint, chunks, empty=name == "Receive"))


def damage_fields(random, requests):
    at, choice = random.randrange(len(requests)), random.random()
    if len(requests) == 1 or choice > 0.15:
        mutate_message(random, requests[at])
    elif choice > 0.1:
        requests.insert(random.randrange(len(requests)), requests[at])
    elif choice > 0.05:
        del requests[at]
    else:
        random.shuffle(requests)


@pytest.mark.parametrize("name", METHODS)
def test_the_undamaged_requests_succeed(new_worker, name):
    """Or the fuzzing of that RPC would end at its first check."""
    for seed in range(6):
        with new_worker(name) as worker:
            requests = worker.valid_requests(name, random.Random(seed))
            assert refusal_of(worker.call, name, requests) is None


@pytest.mark.parametrize("name", METHODS)
def test_damaged_requests(new_worker, name):
    def play(random):
        for _ in range(RICH.get(name, 1)):
            with new_worker(name) as worker:
                requests = worker.valid_requests(name, random)
                for _ in range(random.choice([1, 1, 1, 2, 4])):
                    damage_fields(random, requests)
                check_call(worker, name, requests)

    run_rounds(f"{name} damage_fields", play)


def test_a_save_that_comes_twice_leaves_the_file_and_can_be_tried_again(new_worker, monkeypatch):
    with new_worker("Save") as worker:
        (request,) = worker.valid_requests("Save", random.Random(0))
        worker.call("Save", [request])
        written = Path(request.path).read_bytes()
        # As if the copy had looked for the file before the first one made it.
        monkeypatch.setattr("zch.checkpoint.root.is_announced", lambda path: True)
        with pytest.raises(zch.Unavailable, match="another copy"):
            worker.call("Save", [request])
        monkeypatch.setattr("zch.checkpoint.root.CheckpointRoot.new_file", lambda _, p: Path(p))
        with pytest.raises(zch.Unavailable, match="another copy"):
            worker.call("Save", [request])
        assert Path(request.path).read_bytes() == written
