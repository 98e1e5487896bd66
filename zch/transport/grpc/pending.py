"""A call to one worker that has begun, and its retries.

To begin calls to all workers, and only then to wait for each, takes no thread per worker.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, NoReturn, TypeAlias, TypeVar

import grpc

from zch.errors import Unavailable
from zch.shard.interface import TrainerRank
from zch.transport.deadlines import Deadline
from zch.transport.grpc.channel import Channel
from zch.transport.grpc.retry import translated
from zch.transport.grpc.status import RETRYABLE
from zch.transport.retry import LEAST_SECONDS, attempts

T = TypeVar("T")

_GRACE_SECONDS = 2.0


def grace_for(trainer: TrainerRank | None) -> float:
    """The worker gives up on the other trainers first, so that it can name who is missing."""
    return _GRACE_SECONDS if trainer is not None and trainer.trainers > 1 else 0.0


class Sent(NamedTuple):
    """One attempt. `wait` gives its reply, and `cancel` does nothing once it has ended."""

    wait: Callable[[], Any]
    cancel: Callable[[], object] = lambda: None

    def then(self, decode: Callable[[Any], Any]) -> "Sent":
        wait = self.wait
        return Sent(lambda: decode(wait()), self.cancel)


# Sends the same request each time, given a stub and the seconds that are left.
Attempt: TypeAlias = Callable[[Any, float], Sent]


class Pending(Generic[T]):
    """Its owner calls `result` or `cancel`."""

    def __init__(
        self,
        worker: str,
        channel: Channel,
        deadline: Deadline,
        attempt: Attempt,
        trainer: TrainerRank | None,
    ) -> None:
        self.was_repeated = False
        self._worker, self._channel, self._deadline = worker, channel, deadline
        self._attempt, self._grace = attempt, grace_for(trainer)
        seconds = deadline.left() + self._grace
        self._ends = time.monotonic() + seconds
        self._send(max(seconds, LEAST_SECONDS))
        channel.begin_wait(self)

    def result(self) -> T:
        try:
            reply = self._answer()
        finally:
            self.cancel()
        if self._grace:
            self._deadline.renew()  # The trainers have met, and go on from here together.
        return reply

    def cancel(self) -> None:
        self._sent.cancel()
        self._channel.end_wait(self)

    def _send(self, left: float) -> None:
        self._stub = self._channel.stub
        try:
            self._sent = self._attempt(self._stub, left)
        except ValueError as error:
            self._sent = Sent(functools.partial(_raise, error))

    def _answer(self) -> T:
        channel, deadline, began = self._channel, self._deadline, time.monotonic()
        for number, left in enumerate(attempts(self._ends - began)):
            if number:
                self.was_repeated = True
                self._send(left)
            try:
                # Only the end of its connection ends a blocking RPC from another thread.
                with deadline.cancellable(channel.redial):
                    reply: T = self._sent.wait()
            except grpc.RpcError as error:
                if error.code() not in RETRYABLE:
                    channel.answered()
                    raise translated(error, self._worker) from None
                details = error.details()
            except ValueError:  # What gRPC raises for a call on a closed channel.
                if self._stub is channel.stub and not channel.is_closed:
                    raise
                details = "the connection was closed"
            else:
                channel.answered()
                deadline.note_wait(self._worker, time.monotonic() - began)
                return reply
            if channel.is_closed:
                raise Unavailable(f"the store was closed during a call to {self._worker}")
        channel.gave_up()
        raise deadline.missed(
            time.monotonic() - began,
            f"{self._worker} did not answer within {deadline.timeout:g} s ({details}); check that "
            "it is running and reachable, or raise the timeout",
        )


def _raise(error: Exception) -> NoReturn:
    raise error
