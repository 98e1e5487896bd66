"""What each worker of a fleet says of itself, whether or not they agree."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from zch.client.session import Session
from zch.errors import ZchError
from zch.shard.interface import Header, ShardHandle, ShardInfo, Status, Version


@dataclass
class Worker:
    shard: ShardHandle
    info: ShardInfo | None = None  # None if it did not answer.
    status: Status | None = None  # None also until a client has opened it.
    error: ZchError | None = None

    @property
    def header(self) -> Header:
        """Names the worker's own store, and no version that it would have to commit."""
        return Header(self.info.identity if self.info else "", 0, Version(0, 0, 0))

    @property
    def is_being_filled(self) -> bool:
        """Only a resize gives a worker its identity before its seed."""
        return self.info is not None and bool(self.info.identity) and self.info.state is None

    @property
    def absence(self) -> str | None:
        """Why the store is elsewhere, if a resize is the reason."""
        if self.is_being_filled:
            return (
                "zch resize is filling these workers, and the store is still on the old ones; if "
                "the command has ended, run it again"
            )
        return self.info.moved.message if self.info and self.info.moved else None

    def describe(self) -> None:
        with self._noting_errors():
            self.info = self.shard.describe()

    def ask_status(self) -> None:
        if (
            not (self.error or self.absence)
            and self.header.identity
            and self.info
            and self.info.state
        ):
            with self._noting_errors():
                self.status = self.shard.status(self.header, with_tables=True)

    def to_json(self) -> dict[str, Any]:
        info, status = self.info, self.status
        latest = None if self.is_being_filled else status or info
        tables = {
            name: {"rows": t.rows, "bytes": t.bytes, "backend": t.backend}
            for name, t in sorted(status.tables.items() if status else ())
        }
        # Only a worker that started from a checkpoint has rows before it is opened.
        known = status is not None or (info is not None and not (info.state or info.identity))
        return {
            "rank": info.rank if info else None,
            "address": self.shard.name.removeprefix("worker "),
            "store": (info.identity or None) if info else None,
            "step": latest.version.step if latest else None,
            "device": status.device if status else None,
            "rows": sum(t.rows for t in (status.tables.values() if status else ()))
            if known
            else None,
            "memory": status.memory if status else None,
            "max_memory": status.max_memory if status else None,
            "tables": tables,
            "moved_to": list(info.moved.addresses) if info and info.moved else None,
            "filling": self.is_being_filled,
            "error": str(self.error) if self.error else None,
        }

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except ZchError as error:
            self.error = error


@dataclass(frozen=True)
class Survey:
    workers: list[Worker]  # By rank, and then those that did not answer.
    infos: list[ShardInfo]
    problems: list[str]
    opened: bool  # Whether the fleet can be read as one store.


def survey(session: Session) -> Survey:
    """Raises only if no worker answers, or if the addresses are not one worker per rank."""
    workers = [Worker(shard) for shard in session.transport.shards]
    session.transport.each(Worker.describe, workers)
    errors = [worker.error for worker in workers if worker.error]
    if len(errors) == len(workers):
        raise errors[0]
    problems, opened = list(dict.fromkeys(w.absence for w in workers if w.absence)), False
    # To open empty workers would fix their seed before the trainer has chosen it.
    if not errors and any(info.state for info in session.ranked()) and not problems:
        try:
            session.open({}, None, follow=False)
            opened = True
            session.transport.each(Worker.describe, [w for w in workers if not w.header.identity])
        except ZchError as error:
            problems.append(str(error))
    session.transport.each(Worker.ask_status, workers)
    workers.sort(key=lambda worker: (worker.info is None, worker.info and worker.info.rank))
    problems += [str(worker.error) for worker in workers if worker.error]
    infos = [worker.info for worker in workers if worker.info]
    return Survey(workers, infos, problems, opened and not problems)


def skew(workers: list[dict[str, Any]]) -> dict[str, Any]:
    """The spread of the steps, and how far the fullest worker's rows are above the mean."""
    steps, rows = ([w[key] for w in workers if w[key] is not None] for key in ("step", "rows"))
    return {
        "steps": max(steps, default=0) - min(steps, default=0),
        "rows": max(rows) * len(rows) / sum(rows) - 1 if any(rows) else 0.0,
    }
