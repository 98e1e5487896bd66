"""Where trainers wait for each other. A wait holds no thread."""

import asyncio
import collections
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zch.errors import OutOfStep, Unavailable, ZchError
from zch.shard.interface import TrainerRank
from zch.transport.grpc.status import TrainersMissing

_MOST_RANKS_NAMED = 32
_SPENT_NONCES_KEPT = 256  # Per rank.


class Met(NamedTuple):
    """A meeting's answer. Some trainers may have it and have gone on, while others ask again."""

    topic: str
    nonces: list[str | None]  # By rank.
    reply: bytes


@dataclass(eq=False)
class _Arrival:
    nonce: str | None
    part: Any
    since: float = field(default_factory=time.monotonic)


@dataclass
class _Meeting:
    outcome: asyncio.Future[Any]
    arrivals: dict[int, _Arrival] = field(default_factory=dict)
    # The latest nonce of each rank. Unlike its part, it outlives the meeting.
    nonces: dict[int, str | None] = field(default_factory=dict)


class Rendezvous:
    """Lives on the event loop's thread."""

    def __init__(self, waited: Callable[[int, float], None] = lambda rank, seconds: None) -> None:
        self._waited = waited
        self._open: dict[tuple[str, int], _Meeting] = {}
        # Each rank's last meeting, so that a retry gets the answer that the others got.
        self._last: dict[int, tuple[tuple[object, str | None], asyncio.Future[Any]]] = {}
        # A late copy of one of these would pass for its rank's next arrival.
        self._spent: dict[int, collections.deque[str]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_SPENT_NONCES_KEPT)
        )
        self._concluding: set[asyncio.Future[Any]] = set()
        self._ending: ZchError | None = None

    def remember(self, met: Met) -> None:
        outcome = asyncio.get_running_loop().create_future()
        outcome.set_result(met.reply)
        for rank, nonce in enumerate(met.nonces):
            self._keep(rank, (met.topic, len(met.nonces)), nonce, outcome)

    def _keep(
        self, rank: int, key: tuple[str, int], nonce: str | None, outcome: asyncio.Future[Any]
    ) -> None:
        if rank in self._last:
            (_, earlier), _ = self._last[rank]
            if earlier is not None and earlier != nonce:
                self._spent[rank].append(earlier)
        self._last[rank] = (key, nonce), outcome

    def recall(self, topic: str, trainer: TrainerRank, nonce: str | None) -> Awaitable[Any] | None:
        """The outcome for a retry, if its meeting has taken place."""
        last_nonce, outcome = self._last.get(trainer.rank, (None, None))
        if (
            outcome is None
            or last_nonce != ((topic, trainer.trainers), nonce)
            or _may_retry(outcome)
        ):
            return None
        return asyncio.shield(outcome)

    def end_all(self, error: ZchError) -> None:
        async def refuse() -> None:
            raise type(error)(*error.args)

        self._ending = error
        for key in list(self._open):
            self._close(key, refuse())

    async def attend(
        self,
        topic: str,
        trainer: TrainerRank,
        nonce: str | None,
        part: Any,
        wait_seconds: float,
        conclude: Callable[[list[Any]], Awaitable[Any]],
    ) -> Any:
        """Once all have come, `conclude` runs once on their parts, in rank order.

        A retry has the same `nonce`. Another nonce takes the rank from its earlier holder.
        """
        key = (topic, trainer.trainers)
        if (outcome := self.recall(topic, trainer, nonce)) is not None:
            return await outcome
        if self._ending is not None:
            raise type(self._ending)(*self._ending.args)
        if nonce in self._spent[trainer.rank]:
            raise OutOfStep(
                "this is a late copy of an exchange that is over; give each a new nonce"
            )

        if (meeting := self._open.get(key)) is None:
            meeting = self._open[key] = _Meeting(asyncio.get_running_loop().create_future())
        arrival = meeting.arrivals[trainer.rank] = _Arrival(nonce, part)
        meeting.nonces[trainer.rank] = nonce
        if len(meeting.arrivals) == trainer.trainers:
            parts = [meeting.arrivals[rank].part for rank in range(trainer.trainers)]
            self._close(key, conclude(parts))
        try:
            await asyncio.wait([meeting.outcome], timeout=wait_seconds)
            # Or both would become the writer, and the gradients of one would be lost unseen.
            if meeting.nonces[trainer.rank] != nonce:
                raise OutOfStep(
                    f"another trainer has come as rank {trainer.rank} of {trainer.trainers}; give "
                    "each trainer its own rank, and stop those of an earlier run"
                )
            if self._open.get(key) is meeting:
                self._close(key, _give_up(trainer, set(meeting.arrivals), wait_seconds))
            return await asyncio.shield(meeting.outcome)
        finally:
            # A caller that hung up has died or will come again; either way its part is void.
            if self._open.get(key) is meeting and meeting.arrivals.get(trainer.rank) is arrival:
                del meeting.arrivals[trainer.rank]
                if not meeting.arrivals:
                    del self._open[key]

    def _close(self, key: tuple[str, int], conclusion: Awaitable[Any]) -> None:
        meeting = self._open.pop(key)
        for rank, arrival in meeting.arrivals.items():
            self._keep(rank, key, arrival.nonce, meeting.outcome)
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


async def _give_up(trainer: TrainerRank, present: set[int], waited: float) -> None:
    missing = [str(rank) for rank in range(trainer.trainers) if rank not in present]
    named = ", ".join(missing[:_MOST_RANKS_NAMED]) + (", ..." * (len(missing) > _MOST_RANKS_NAMED))
    raise TrainersMissing(
        f"trainer rank{'s' * (len(missing) > 1)} {named} of {trainer.trainers} did not come within "
        f"{waited:g} s. Check that every trainer is alive and makes the same calls to update, "
        "assign, remove, save and restore"
    )
