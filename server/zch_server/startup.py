"""What a worker holds when it begins to serve: nothing, a checkpoint, its journal, or a replica."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from zch.checkpoint.local import LOCAL
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.storage import Files
from zch.core.history import Stretch, passes_through
from zch.core.records import StoreState
from zch.errors import CheckpointError, InvalidInput, OutOfStep
from zch.serving import logs
from zch.shard.machine import StepMachine
from zch.shard.ownership import START_AFRESH, Ownership
from zch.shard.shard import Shard
from zch_server.journal.journal import Journal
from zch_server.replay import events_of, limit_memory, replay

T = TypeVar("T")

_UNREAD = "recovered from the journal, and left --checkpoint unread"
# What the first release did not count of a table, at most.
_MOST_SPARE_BYTES, _FIXED_BYTES = 8 * 2**20, 256 * 2**10


class Stopped(Exception):
    """A signal came in the middle of a load."""


def until(stopped: Callable[[], bool], items: Iterable[T]) -> Iterator[T]:
    for item in items:
        if stopped():
            raise Stopped
        yield item


def fill(
    shard: Shard,
    checkpoint: str | None,
    journal: Journal | None,
    stopped: Callable[[], bool],
    files: Files = LOCAL,
) -> None:
    """The journal wins unless it has lost saved steps, so one command both starts and recovers."""
    machine = shard.machine
    if journal is not None and journal.exists:
        _recover(shard, journal, stopped)
        saved = None if checkpoint is None else _saved_state(machine, checkpoint, files)
        if saved is None or not _has_lost_steps(machine, saved):
            machine.journal = journal
            if saved is not None:
                _go_on_beside(machine, saved)
            return
        steps: dict[str, Any] = {
            "journal_step": machine.version.step,
            "checkpoint_step": saved.step,
        }
        logs.event(logging.WARNING, "the journal is behind --checkpoint, and is replaced", **steps)
        # A new incarnation, so that it joins no worker that has kept its journal.
        machine.reset()
        machine.ownership = Ownership()
    if checkpoint is not None:
        _load(shard, checkpoint, stopped, files)
    if journal is not None:
        journal.begin(until(stopped, events_of(machine)))
    machine.journal = journal


def _saved_state(machine: StepMachine, path: str, files: Files) -> StoreState | None:
    """A worker with a journal needs no checkpoint, so one that cannot be read is no error."""
    ownership, tables = machine.ownership, machine.tables
    if not (ownership.origin or ownership.source or (tables and tables.state.tables)):
        raise InvalidInput(
            "the journal is of a start without --checkpoint, and holds no table, so the "
            "store would be empty; empty the --journal directory, or leave out --checkpoint"
        )
    try:
        with open_checkpoint(path, files) as checkpoint:
            return checkpoint.state
    except (CheckpointError, InvalidInput) as error:
        logs.event(logging.WARNING, _UNREAD, reason=str(error))
        return None


def _has_lost_steps(machine: StepMachine, saved: StoreState) -> bool:
    """Whether the save goes on from where the journal ends, and no restore has undone it.

    Say the journal ends at step 10, and the save is of step 30 of the same run. If the store came
    to step 10 by training, it has lost 20 steps. If it came there by a restore, it has undone them.
    """
    tables, version, staged = machine.tables, machine.version, machine.staged
    if tables is None or machine.ownership.moved:
        return False
    if staged is not None:  # The other workers may have committed it.
        tables, version = staged.tables or tables, staged.version
    if saved.step <= version.step:
        return False
    # A restore begins a new epoch. So all steps of the journal's last writer came after it.
    last_step = dict(saved.history).get(machine.ownership.author())
    if last_step is not None and last_step > version.step:
        return True
    was_not_restored = last_step is not None or tables.state.own_steps > 0 or version.epoch == 0
    return was_not_restored and saved.descends_from(tables.state)


def _go_on_beside(machine: StepMachine, saved: StoreState) -> None:
    staged = machine.staged
    if (
        staged
        and staged.step
        and passes_through(saved.history, Stretch(staged.step.author, staged.version.step))
    ):
        machine.commit_staged()  # It was saved, so only the entry of its commit is missing.
    steps: dict[str, Any] = {"journal_step": machine.version.step, "checkpoint_step": saved.step}
    if (
        machine.tables is None
        or machine.ownership.moved
        or machine.tables.state.descends_from(saved)
    ):
        logs.event(logging.WARNING, _UNREAD, **steps)
    else:
        reason = "a restore undid it, or it is of another run; to go on from it, restore it"
        logs.event(
            logging.WARNING,
            "the journal does not lead through --checkpoint",
            **steps,
            reason=reason,
        )


def _load(shard: Shard, path: str, stopped: Callable[[], bool], files: Files) -> None:
    logs.event(logging.INFO, "loading checkpoint", path=path)
    began = time.monotonic()
    with open_checkpoint(path, files) as checkpoint:
        chunks = until(stopped, checkpoint.chunks(shard.buckets))
        with _leeway(shard.machine, len(checkpoint.state.tables)):
            shard.start_from(checkpoint.manifest.checksum, checkpoint.state, chunks)
        seconds = round(time.monotonic() - began, 3)
        logs.event(logging.INFO, "checkpoint loaded", step=checkpoint.state.step, seconds=seconds)


@contextlib.contextmanager
def _leeway(machine: StepMachine, tables: int) -> Iterator[None]:
    """The first release counted less, and a checkpoint that fitted its limit must still open."""
    if (limit := machine.max_memory) is None:
        yield
        return
    machine.max_memory = limit + min(limit // 3, tables * _MOST_SPARE_BYTES) + tables * _FIXED_BYTES
    try:
        yield
    finally:
        machine.max_memory = limit
        limit_memory(machine, limit)
    if machine.tables and (memory := machine.tables.engine.memory) > limit:
        remedy = "steps that add rows are refused until you raise it"
        logs.event(logging.WARNING, "over --max-memory", bytes=memory, reason=remedy)


def _recover(shard: Shard, journal: Journal, stopped: Callable[[], bool]) -> None:
    began = time.monotonic()
    try:
        replay(shard.machine, until(stopped, journal.replay()))
    except (InvalidInput, OutOfStep) as error:
        raise CheckpointError(
            f"the journal cannot be replayed: {error}. Start the worker with the flags that it "
            f"had. If those are the same, the journal is damaged: {START_AFRESH}"
        ) from None
    seconds = round(time.monotonic() - began, 3)
    logs.event(
        logging.INFO, "journal replayed", step=shard.describe().version.step, seconds=seconds
    )
