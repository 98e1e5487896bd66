"""Where trainers wait for each other. A wait holds no thread."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from zch.errors import OutOfStep, Unavailable
from zch.rpc.status import TrainersMissing
from zch.shard.interface import Seat

_MOST_RANKS_NAMED = 32


@dataclass(eq=False)
class _Arrival:
    ticket: Hashable
    part: Any
    since: float = field(default_factory=time.monotonic)


@dataclass
class _Meeting:
    outcome: asyncio.Future[Any]
    arrivals: dict[int, _Arrival] = field(default_factory=dict)
    # The latest ticket of each rank. Unlike its part, it outlives the meeting.
    tickets: dict[int, Hashable] = field(default_factory=dict)


class Meetings:
    """Lives on the event loop's thread."""

    def __init__(self, waited: Callable[[int, float], None] = lambda rank, seconds: None) -> None:
        self._waited = waited
        self._open: dict[Hashable, _Meeting] = {}
        # Each rank's last meeting, so that a retry gets the answer that the others got.
        self._last: dict[int, tuple[Hashable, asyncio.Future[Any]]] = {}
        self._concluding: set[asyncio.Future[Any]] = set()

    async def attend(
        self,
        topic: Hashable,
        seat: Seat,
        ticket: Hashable,
        part: Any,
        wait_seconds: float,
        conclude: Callable[[list[Any]], Awaitable[Any]],
    ) -> Any:
        """Once all have come, `conclude` runs once on their parts, in rank order.

        A retry has the same `ticket`. Another ticket takes the rank from its earlier holder.
        """
        key = (topic, seat.trainers)
        last_ticket, outcome = self._last.get(seat.rank, (None, None))
        if outcome is not None and last_ticket == (key, ticket) and not _may_retry(outcome):
            return await asyncio.shield(outcome)

        if (meeting := self._open.get(key)) is None:
            meeting = self._open[key] = _Meeting(asyncio.get_running_loop().create_future())
        arrival = meeting.arrivals[seat.rank] = _Arrival(ticket, part)
        meeting.tickets[seat.rank] = ticket
        if len(meeting.arrivals) == seat.trainers:
            parts = [meeting.arrivals[rank].part for rank in range(seat.trainers)]
            self._close(key, conclude(parts))
        try:
            await asyncio.wait([meeting.outcome], timeout=wait_seconds)
            # Or both would become the writer, and the gradients of one would be lost unseen.
            if meeting.tickets[seat.rank] != ticket:
                raise OutOfStep(
                    f"another trainer has come as rank {seat.rank} of {seat.trainers}; give each "
                    "trainer its own rank, and stop those of an earlier run"
                )
            if self._open.get(key) is meeting:
                self._close(key, _give_up(seat, set(meeting.arrivals), wait_seconds))
            return await asyncio.shield(meeting.outcome)
        finally:
            # A caller that hung up has died or will come again; either way its part is void.
            if self._open.get(key) is meeting and meeting.arrivals.get(seat.rank) is arrival:
                del meeting.arrivals[seat.rank]
                if not meeting.arrivals:
                    del self._open[key]

    def _close(self, key: Hashable, conclusion: Awaitable[Any]) -> None:
        meeting = self._open.pop(key)
        for rank, arrival in meeting.arrivals.items():
            self._last[rank] = (key, arrival.ticket), meeting.outcome
            self._waited(rank, time.monotonic() - arrival.since)
        meeting.arrivals.clear()

        def announce(task: asyncio.Future[Any]) -> None:
            self._concluding.discard(task)
            if task.cancelled():
                meeting.outcome.cancel()
            elif error := task.exception():
                meeting.outcome.set_exception(error)
                meeting.outcome.exception()  # It is no fault if no one is left to hear it.
            else:
                meeting.outcome.set_result(task.result())

        task = asyncio.ensure_future(conclusion)
        self._concluding.add(task)  # The loop holds tasks only weakly.
        task.add_done_callback(announce)


def _may_retry(outcome: asyncio.Future[Any]) -> bool:
    return outcome.done() and type(outcome.exception()) is Unavailable


async def _give_up(seat: Seat, present: set[int], waited: float) -> None:
    missing = [str(rank) for rank in range(seat.trainers) if rank not in present]
    named = ", ".join(missing[:_MOST_RANKS_NAMED]) + (", ..." * (len(missing) > _MOST_RANKS_NAMED))
    raise TrainersMissing(
        f"trainer rank{'s' * (len(missing) > 1)} {named} of {seat.trainers} did not come within "
        f"{waited:g} s. Check that every trainer is alive and makes the same calls to update, "
        "assign, remove, save and restore"
    )
