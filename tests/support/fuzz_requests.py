"""What must hold after any call to a worker: a clear refusal or a success, and a sound shard."""

import dataclasses
import math

from fuzz_support import IDS, MOST_BYTES, refusal_of
from request_samples import (
    IDENTITY,
    digest_of,
    dump_of,
    loaded_shard,
    reader_header,
    step_of,
)

from zch import limits
from zch.core.change import Kind, share_of
from zch.core.rows import Missing
from zch.shard.interface import Header, Version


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


def check_call(worker, name, requests):
    """Returns whether the call succeeded."""
    for request in requests:
        # To wait for other trainers as long as it was asked to is no hang.
        if hasattr(request, "seat") and 0 < request.seat.wait_seconds < 1e38:
            request.seat.wait_seconds = 0.001
        if name == "Hold" and 0 < request.seconds < math.inf:
            request.seconds = 0.001
    before = contents_of(worker.shard)
    if refusal := refusal_of(worker.call, name, requests):
        assert contents_of(worker.shard) == before
    info = worker.shard.describe()
    if (info.state or info.staged) and not info.moved:
        check_still_works(worker.shard)
    return refusal is None
