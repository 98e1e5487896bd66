"""Where a process can be killed: the product's functions, wrapped from outside."""

import functools
import os
import pkgutil
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from zch_server.rendezvous import Met

from zch.core.records import Chunk
from zch.shard.events import Committed
from zch.shard.interface import Version

SHARD = "zch.shard.shard:Shard."
MACHINE = "zch.shard.machine:StepMachine."
SOURCE = "zch_server.resizing:ResizeSource."
TARGET = "zch_server.resizing:ResizeTarget."
REMOTE = "zch.transport.grpc.remote:RemoteShard."
BATCHES = "zch.transport.grpc.batch_calls:BatchCalls."
TRANSPORT = "zch.transport.grpc.transport:GrpcTransport."
RECORD = "zch_server.journal.journal:Journal.record"
FOLDER = "zch_server.journal.folder:"
SEND_CHUNK = "zch.transport.grpc.codec:put_chunk"
SEAL = "zch.checkpoint.files:File.seal"
PUBLISH = "zch.checkpoint.commit:LockedDraft.publish"


class Point(NamedTuple):
    function: str
    moment: str  # "before" or "after" the call, or "torn": after half of what it wrote.
    applies: Callable = lambda *args: True
    needs: str = ""  # What the round must have, for the point to be reached.
    during: str | None = None


def is_serving(machine, *_):
    return machine.journal is not None and not machine.is_being_filled


def is_arriving(machine, *_):
    return machine.journal is not None and machine.is_being_filled


def is_for_the_last(_, header, *__):
    """The calls to the other workers have begun."""
    return header.buckets.stop == 768


def second_is(kind):
    return lambda _, second: isinstance(second, kind)


def carries(kind):
    return lambda _, message: isinstance(message.item, kind)


WORKER = {
    "after claim": Point(SHARD + "claim", "after", needs="start"),
    "before prepare": Point(SHARD + "prepare", "before"),
    "mid-append": Point("zch_server.journal.log:write_entry", "torn"),
    "after prepare": Point(SHARD + "prepare", "after"),
    "before commit": Point(MACHINE + "commit_staged", "before", is_serving),
    "mid-commit": Point(RECORD, "after", second_is(Committed)),
    "after commit": Point(MACHINE + "commit_staged", "after", is_serving),
    "before a meeting is logged": Point(RECORD, "before", second_is(Met), "team"),
    "after a meeting is logged": Point(RECORD, "after", second_is(Met), "team"),
    "compaction, new log": Point(
        FOLDER + "Folder.create", "after", lambda _, k, n, e: k == "log" and n > 1, "compaction"
    ),
    "compaction, mid-snapshot": Point(
        FOLDER + "write_entry", "torn", lambda f, at, entry, *salt: bool(entry.arrays), "compaction"
    ),
    "compaction, before sweep": Point(
        FOLDER + "Folder.sweep", "before", lambda _, number, *spares: number > 1, "compaction"
    ),
    "mid-recovery": Point("zch_server.replay:_apply", "after", second_is(Committed), "recovery"),
    "mid-restore": Point(RECORD, "after", needs="restore", during="restore"),
    "restore staged": Point(MACHINE + "stage_tables", "after", needs="restore", during="restore"),
}
TRAINER = {
    "after claim": Point(REMOTE + "claim", "after", needs="start leader"),
    "after measure": Point(TRANSPORT + "measure", "after", needs="team"),
    "before prepare": Point(BATCHES + "prepare", "before", is_for_the_last),
    "after one prepare": Point(BATCHES + "prepare", "after"),
    "before commit": Point("zch.client.writer:Writer._commit", "before"),
    "mid-commit": Point(BATCHES + "commit", "before", is_for_the_last, "several"),
    "mid-restore": Point(BATCHES + "commit", "before", needs="restore leader", during="restore"),
}
for save in ("full save", "delta save"):
    WORKER[f"{save}, streaming"] = Point(SEND_CHUNK, "after", needs="no-root", during=save)
    WORKER[f"{save}, writing"] = Point(SEAL, "before", needs="root", during=save)
    TRAINER[f"{save}, writing"] = Point(
        "zch.client.saving:_finish", "after", needs="leader", during=save
    )
    TRAINER[f"{save}, before rename"] = Point("os:replace", "before", needs="leader", during=save)
    TRAINER[f"{save}, published"] = Point(PUBLISH, "after", needs="leader", during=save)

_resizing = functools.partial(Point, needs="resize", during="resize")
OLD_WORKER = {
    "resize, ticket given": _resizing(SOURCE + "begin", "after", needs="resize leader"),
    "resize, mid-copy": _resizing(SEND_CHUNK, "after"),
    "resize, before switch": _resizing(SOURCE + "move", "before"),
    "resize, after switch": _resizing(
        RECORD, "after", lambda _, event: bool(getattr(event, "moved", None))
    ),
}
NEW_WORKER = {
    "resize, mid-copy": _resizing(TARGET + "receive", "after", carries(Chunk)),
    "resize, before switch": _resizing(TARGET + "receive", "after", carries(Version)),
    "resize, after switch": Point(MACHINE + "commit_staged", "before", is_arriving, "resize"),
}
COMMAND = {
    "mid-copy": _resizing(REMOTE + "receive", "after", carries(Chunk)),
    "holding steps": _resizing("zch.client.resize:_Move._switch", "before"),
    "before switch": _resizing(REMOTE + "move", "before"),
    "after switch": _resizing("zch.client.resize:_finish", "before"),
    "before last commit": _resizing(REMOTE + "commit", "before"),
}
POINTS = {
    "worker": WORKER | OLD_WORKER,
    "new worker": WORKER | NEW_WORKER,
    "trainer": TRAINER,
    "resize": COMMAND,
}


def wrap(function, wrapper):
    """From now on, `wrapper(original, *args)` runs in place of "module:Class.method"."""
    module, _, path = function.partition(":")
    owner, _, name = path.rpartition(".")
    holder = pkgutil.resolve_name(f"{module}:{owner}")
    original = getattr(holder, name)
    setattr(holder, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def arm(board, role, rank):
    for number, fault in board.faults_of(role, rank):
        point = POINTS[role][fault.name]
        wrap(point.function, functools.partial(_maybe_die, board, number, point))


def _maybe_die(board, number, point, original, *args, **kwargs):
    applies = point.applies(*args)
    result = None if point.moment == "before" else original(*args, **kwargs)
    if applies and board.is_due(number):
        if point.moment == "torn":
            file, start, *_ = args
            file.resize((start + result) // 2)
        time.sleep(board.faults[number].seconds)  # The other threads get ahead.
        board.fired[number] = True
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*args, **kwargs) if point.moment == "before" else result
