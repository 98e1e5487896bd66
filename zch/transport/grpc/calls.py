"""The shapes of call to one worker, each with its retries. All end by the current deadline."""

import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from zch.errors import InvalidInput, Unavailable
from zch.shard.interface import TrainerRank
from zch.transport import deadlines
from zch.transport.deadlines import Deadline
from zch.transport.grpc.channel import Channel
from zch.transport.grpc.retry import Watchdog, translated
from zch.transport.grpc.status import RETRYABLE
from zch.transport.retry import attempts

T = TypeVar("T")

# The worker gives up on the other trainers first, so that its answer can name who is missing.
_GRACE_SECONDS = 2.0


class Calls:
    """A `method` is the name of an RPC, as each attempt may be on a new connection."""

    def __init__(
        self, worker: str, channel: Channel, timeout: float, metadata: tuple[tuple[str, str], ...]
    ) -> None:
        self._worker, self._channel = worker, channel
        self._timeout, self.metadata = timeout, metadata
        self._process = os.getpid()

    def wait_for_trainers(self) -> float:
        """The seconds for which the worker is to wait for them, rounded for its messages."""
        return min(self._timeout, math.floor(10 * deadlines.current(self._timeout).left() + 1) / 10)

    def retrying(
        self, method: str, send: Callable[[Any, float], T], trainer: TrainerRank | None = None
    ) -> T:
        """Calls `send(the stub's method, time left)`, which sends the same bytes each time."""
        if os.getpid() != self._process:
            raise InvalidInput(
                "a connection cannot be used in a forked process, such as a DataLoader worker; "
                "look up rows in the main process, or spawn processes that call zch.connect"
            )
        deadline = deadlines.current(self._timeout)
        with self._channel.waiting():
            if trainer is None or trainer.trainers == 1:
                return self._answer(method, send, deadline, deadline.left())
            reply = self._answer(method, send, deadline, deadline.left() + _GRACE_SECONDS)
        deadline.renew()  # The trainers have met, and go on from here together.
        return reply

    def _answer(
        self, method: str, send: Callable[[Any, float], T], deadline: Deadline, seconds: float
    ) -> T:
        channel, began = self._channel, time.monotonic()
        for left in attempts(seconds):
            stub = channel.stub
            try:
                # Only the end of its connection ends a blocking RPC from another thread.
                with deadline.cancellable(channel.redial):
                    reply = send(getattr(stub, method), left)
            except grpc.RpcError as error:
                if error.code() not in RETRYABLE:
                    channel.answered()
                    raise translated(error, self._worker) from None
                details = error.details()
            except ValueError:  # What gRPC raises for a call on a closed channel.
                if stub is channel.stub and not channel.is_closed:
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

    def unary(self, method: str, request: Any, trainer: TrainerRank | None = None) -> Any:
        return self.retrying(
            method, lambda rpc, left: rpc(request, timeout=left, metadata=self.metadata), trainer
        )

    def upload(
        self, method: str, requests: Callable[[], Iterator[Any]], trainer: TrainerRank | None = None
    ) -> Any:
        deadline = deadlines.current(self._timeout)
        grace = _GRACE_SECONDS if trainer and trainer.trainers > 1 else 0

        def send(rpc: Any, left: float) -> Any:
            watchdog = Watchdog(left, self._timeout + grace)
            failures: list[Exception] = []
            messages = requests()

            # gRPC runs this on its own thread, and would log an error rather than raise it.
            def fed() -> Iterator[Any]:
                try:
                    for number, request in enumerate(messages):
                        if number:  # gRPC takes the first even if no one listens.
                            watchdog.feed()
                            deadline.renew()
                        yield request
                        watchdog.feed(our_turn=True)  # gRPC has sent it, and wants the next.
                    watchdog.feed()
                except Exception as error:
                    failures.append(error)

            future = rpc.future(fed(), metadata=self.metadata)
            watchdog.watch(future.cancel)
            try:
                return future.result()
            except (grpc.RpcError, grpc.FutureCancelledError):
                if watchdog.blames_us:
                    raise self._too_slow("read one chunk for") from None
                raise (failures[0] if failures else future) from None
            finally:
                watchdog.stop()
                future.cancel()

        reply = self.retrying(method, send, trainer)
        deadline.renew()
        return reply

    def replies(
        self, method: str, request: Callable[[], Any], watched: bool = True
    ) -> tuple[Any, Iterator[Any], Callable[[], None]]:
        """The first reply, the others, and a way to hang up. It retries until it has the first."""

        def start(rpc: Any, left: float) -> tuple[Any, Iterator[Any], Callable[[], None]]:
            replies = rpc(request(), metadata=self.metadata)
            watchdog = Watchdog(left, self._timeout)
            watchdog.watch(replies.cancel)

            def close() -> None:
                watchdog.stop()
                replies.cancel()

            def rest() -> Iterator[Any]:
                deadline = deadlines.current(self._timeout)
                try:
                    with deadline.cancellable(replies.cancel), self._channel.waiting():
                        for reply in replies:
                            self._channel.answered()
                            watchdog.feed(our_turn=True)
                            deadline.renew()
                            yield reply
                            watchdog.feed()
                            deadline.renew()
                except grpc.RpcError as error:
                    if watchdog.blames_us:
                        raise self._too_slow("write one chunk from") from None
                    raise translated(error, self._worker) from None
                finally:
                    close()

            try:
                first = next(replies)
            except BaseException:
                close()
                raise
            watchdog.feed()
            if not watched:
                watchdog.stop()
            return first, rest(), close

        return self.retrying(method, start)

    def _too_slow(self, action: str) -> Unavailable:
        return Unavailable(
            f"this process took over {self._timeout:g} s to {action} {self._worker}; check this "
            "machine's disk and load, or raise the timeout"
        )
