"""The shapes of call to one worker, each with its retries. All end by the current deadline."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from zch.errors import InvalidInput, Unavailable
from zch.shard.interface import TrainerRank
from zch.transport import deadlines
from zch.transport.grpc.channel import Channel
from zch.transport.grpc.pending import Attempt, Pending, Sent, grace_for
from zch.transport.grpc.replies import Replies
from zch.transport.grpc.retry import Watchdog, translated

T = TypeVar("T")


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

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise InvalidInput(
                "a connection cannot be used in a forked process, such as a DataLoader worker; "
                "look up rows in the main process, or spawn processes that call zch.connect"
            )

    def begin(self, attempt: Attempt, trainer: TrainerRank | None = None) -> Pending[Any]:
        self.check_process()
        deadline = deadlines.current(self._timeout)
        return Pending(self._worker, self._channel, deadline, attempt, trainer)

    def retrying(
        self, method: str, send: Callable[[Any, float], T], trainer: TrainerRank | None = None
    ) -> T:
        """Calls `send(the stub's method, time left)`, which sends the same bytes each time."""

        def attempt(stub: Any, left: float) -> Sent:
            return Sent(functools.partial(send, getattr(stub, method), left))

        reply: T = self.begin(attempt, trainer).result()
        return reply

    def unary(self, method: str, request: Any, trainer: TrainerRank | None = None) -> Any:
        return self.retrying(
            method, lambda rpc, left: rpc(request, timeout=left, metadata=self.metadata), trainer
        )

    def once(self, method: str, request: Any, most_seconds: float) -> Any:
        """One short try, which leaves the call most of its time. None if it fails."""
        seconds = min(most_seconds, deadlines.current(self._timeout).left() / 2)

        def send(rpc: Any, left: float) -> Any:
            try:
                return rpc(request, timeout=seconds, metadata=self.metadata)
            except grpc.RpcError:
                return None

        return self.retrying(method, send)

    def send(self, stub: Any, left: float, method: str, request: Any, alone: bool) -> Sent:
        """One attempt, of one message each way. If it is `alone`, it is sent when waited for."""
        if alone:
            return Sent(functools.partial(stub.blocking[method], request, left, self.metadata))
        replies = Replies(stub.begun[method](request, timeout=left, metadata=self.metadata))
        return Sent(replies.only, replies.abandon)

    def upload(self, method: str, requests: Callable[[], Iterator[Any]]) -> Any:
        return self.begin(
            lambda stub, left: self.send_stream(stub, left, method, requests())
        ).result()

    def send_stream(
        self,
        stub: Any,
        left: float,
        method: str,
        requests: Iterator[Any],
        trainer: TrainerRank | None = None,
        is_long: bool = True,
    ) -> Sent:
        """One attempt. One that `is_long` may take any time while it moves."""
        renew = deadlines.current(self._timeout).renew if is_long else lambda: None
        watchdog = Watchdog(left, self._timeout + grace_for(trainer))
        failures: list[Exception] = []

        # gRPC runs this on its own thread, and would log an error rather than raise it.
        def fed() -> Iterator[Any]:
            try:
                for number, request in enumerate(requests):
                    if number:  # gRPC takes the first even if no one listens.
                        watchdog.feed()
                        renew()
                    yield request
                    watchdog.feed(our_turn=True)  # gRPC has sent it, and wants the next.
                watchdog.feed()
            except Exception as error:
                failures.append(error)

        def wait() -> Any:
            try:
                reply = _result(future, watchdog)
            except (grpc.RpcError, grpc.FutureCancelledError):
                if watchdog.blames_us:
                    raise self._too_slow("read one chunk for") from None
                raise (failures[0] if failures else future) from None
            renew()
            return reply

        future = getattr(stub, method).future(
            fed(), None if is_long else left, metadata=self.metadata
        )
        return Sent(wait, future.cancel)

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
                    self._channel.begin_wait(watchdog)
                    with deadline.cancellable(replies.cancel):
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
                    self._channel.end_wait(watchdog)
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


def _result(future: Any, watchdog: Watchdog) -> Any:
    while True:
        try:
            return future.result(max(0.0, watchdog.seconds_left()))
        except grpc.FutureTimeoutError:
            if watchdog.has_expired():
                future.cancel()
