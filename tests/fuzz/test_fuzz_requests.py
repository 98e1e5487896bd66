"""Every RPC, with damaged requests: a clear refusal or a success, and a shard that still works."""

import contextlib
import dataclasses
import math
import random

import pytest
from fuzz_support import IDS, MOST_BYTES, refusal_of, run_rounds, trained_store
from google.protobuf.message import DecodeError
from mutations import mutate_bytes, mutate_message
from request_samples import (
    IDENTITY,
    METHODS,
    Worker,
    digest_of,
    dump_of,
    loaded_shard,
    reader_header,
    step_of,
)

from zch import limits
from zch.checkpoint.reader import open_checkpoint
from zch.core.change import Kind, share_of
from zch.core.routing import buckets_of_rank
from zch.core.rows import Missing
from zch.shard.interface import Header, Version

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


def damage_bytes(random, requests):
    """Bytes that do not parse never reach the service, so it draws until some do."""
    at = random.randrange(len(requests))
    while True:
        with contextlib.suppress(DecodeError):
            data = mutate_bytes(random, requests[at].SerializeToString())
            requests[at] = type(requests[at]).FromString(data)
            return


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


def contents_of(shard):
    return shard.describe().state and digest_of(shard)


def check_still_works(shard):
    """Commits what was staged, then trains, reads, and copies the records to another shard."""
    info = shard.describe()
    machine = shard.machine  # Receive sets another identity.
    machine.ownership = dataclasses.replace(machine.ownership, identity=IDENTITY)
    shard.commit(reader_header(info.staged))
    info = shard.describe()
    if info.version.step < limits.MAX_CLOCK - 2:  # A restore may have used up the steps.
        header = Header(IDENTITY, info.epoch + 1, info.version)
        version = Version(header.epoch, 1, info.version.step + 1)
        shard.claim(header, "the check")
        shard.prepare(header, step_of(Kind.UPDATE, version, info.state.tables.values()))
        shard.commit(header._replace(version=version))
    share = share_of(dict.fromkeys(info.state.tables, IDS), shard.schema(reader_header()))
    rows, _ = shard.lookup(reader_header(), share, Missing.INITIAL).found
    assert rows.flat().size == IDS.size * sum(table.dim for table in info.state.tables.values())
    assert sum(t.bytes for t in shard.status(reader_header(), True).tables.values()) < MOST_BYTES
    assert digest_of(loaded_shard(*dump_of(shard)))[1:] == digest_of(shard)[1:]


@pytest.mark.parametrize("name", METHODS)
def test_the_undamaged_requests_succeed(new_worker, name):
    """Or the fuzzing of that RPC would end at its first check."""
    for seed in range(6):
        with new_worker(name) as worker:
            requests = worker.valid_requests(name, random.Random(seed))
            assert refusal_of(worker.call, name, requests) is None


@pytest.mark.parametrize("damage", [damage_bytes, damage_fields])
@pytest.mark.parametrize("name", METHODS)
def test_damaged_requests(new_worker, name, damage):
    def play(random):
        for _ in range(RICH.get(name, 1)):
            with new_worker(name) as worker:
                requests = worker.valid_requests(name, random)
                for _ in range(random.choice([1, 1, 1, 2, 4])):
                    damage(random, requests)
                for request in requests:
                    # To wait for other trainers as long as it was asked to is no hang.
                    if hasattr(request, "seat") and 0 < request.seat.wait_seconds < 1e38:
                        request.seat.wait_seconds = 0.001
                    if name == "Hold" and 0 < request.seconds < math.inf:
                        request.seconds = 0.001
                before = contents_of(worker.shard)
                if refusal_of(worker.call, name, requests):
                    assert contents_of(worker.shard) == before
                info = worker.shard.describe()
                if (info.state or info.staged) and not info.moved:
                    check_still_works(worker.shard)

    run_rounds(f"{name} {damage.__name__}", play)
