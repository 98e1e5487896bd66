"""What a worker holds when it begins to serve: nothing, a checkpoint, its journal, or a replica."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from zch.checkpoint.reader import open_checkpoint
from zch.errors import CheckpointError, InvalidInput, OutOfStep
from zch.serving import logs
from zch.shard.shard import Shard
from zch_server.journal.journal import Journal
from zch_server.replay import events_of, replay

T = TypeVar("T")


class Stopped(Exception):
    """A signal came in the middle of a load."""


def until(stopped: Callable[[], bool], items: Iterable[T]) -> Iterator[T]:
    for item in items:
        if stopped():
            raise Stopped
        yield item


def fill(
    shard: Shard, checkpoint: str | None, journal: Journal | None, stopped: Callable[[], bool]
) -> None:
    """A journal is newer than the checkpoint that it began from, so that one command does both."""
    if journal is not None and journal.exists:
        _recover(shard, journal, stopped)
        if checkpoint is not None:
            state, ownership = shard.describe().state, shard.machine.ownership
            if not (ownership.origin or ownership.source or (state and state.tables)):
                raise InvalidInput(
                    "the journal is of a start without --checkpoint, and holds no table, so the "
                    "store would be empty; empty the --journal directory, or leave out --checkpoint"
                )
            logs.event(logging.WARNING, "recovered from the journal, and left --checkpoint unread")
    else:
        if checkpoint is not None:
            _load(shard, checkpoint, stopped)
        if journal is not None:
            journal.begin(until(stopped, events_of(shard.machine)))
    shard.machine.journal = journal


def _load(shard: Shard, path: str, stopped: Callable[[], bool]) -> None:
    logs.event(logging.INFO, "loading checkpoint", path=path)
    began = time.monotonic()
    with open_checkpoint(path) as checkpoint:
        chunks = until(stopped, checkpoint.chunks(shard.buckets))
        shard.start_from(checkpoint.manifest.checksum, checkpoint.state, chunks)
        seconds = round(time.monotonic() - began, 3)
        logs.event(logging.INFO, "checkpoint loaded", step=checkpoint.state.step, seconds=seconds)


def _recover(shard: Shard, journal: Journal, stopped: Callable[[], bool]) -> None:
    began = time.monotonic()
    try:
        replay(shard.machine, until(stopped, journal.replay()))
    except (InvalidInput, OutOfStep) as error:
        raise CheckpointError(
            f"the journal cannot be replayed: {error}. Start the worker with the flags that it "
            "had; if those are the same, the journal is damaged"
        ) from None
    seconds = round(time.monotonic() - began, 3)
    logs.event(
        logging.INFO, "journal replayed", step=shard.describe().version.step, seconds=seconds
    )
