"""The shapes of call to one worker, each with its retries and its deadline."""

import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from zch.errors import InvalidInput
from zch.shard.interface import TrainerRank
from zch.transport.grpc.retry import Watchdog, translated, with_retries

T = TypeVar("T")

# The worker gives up on the other trainers first, so that its answer can name who is missing.
_GRACE_SECONDS = 2.0


class Calls:
    def __init__(self, worker: str, timeout: float, metadata: tuple[tuple[str, str], ...]) -> None:
        self._worker, self._timeout, self.metadata = worker, timeout, metadata
        self._process = os.getpid()

    def _patience(self, trainer: TrainerRank | None) -> float:
        return self._timeout + (_GRACE_SECONDS if trainer and trainer.trainers > 1 else 0)

    def retrying(self, send: Callable[[float], T], trainer: TrainerRank | None = None) -> T:
        if os.getpid() != self._process:
            raise InvalidInput(
                "a connection cannot be used in a forked process, such as a DataLoader worker; "
                "look up rows in the main process, or spawn processes that call zch.connect"
            )
        return with_retries(send, self._worker, self._patience(trainer))

    def unary(self, method: Any, request: Any, trainer: TrainerRank | None = None) -> Any:
        return self.retrying(
            lambda left: method(request, timeout=left, metadata=self.metadata), trainer
        )

    def upload(
        self, method: Any, requests: Callable[[], Iterator[Any]], trainer: TrainerRank | None = None
    ) -> Any:
        def send(left: float) -> Any:
            watchdog = Watchdog(left)
            failures: list[Exception] = []

            # gRPC runs this on its own thread, and would log an error rather than raise it.
            def fed() -> Iterator[Any]:
                try:
                    for request in requests():
                        watchdog.feed()
                        yield request
                except Exception as error:
                    failures.append(error)

            future = method.future(fed(), metadata=self.metadata)
            watchdog.watch(future.cancel)
            try:
                return future.result()
            except (grpc.RpcError, grpc.FutureCancelledError):
                raise (failures[0] if failures else future) from None
            finally:
                watchdog.stop()
                future.cancel()

        return self.retrying(send, trainer)

    def replies(
        self, method: Any, request: Callable[[], Any], watched: bool = True
    ) -> tuple[Any, Iterator[Any], Callable[[], None]]:
        """The first reply, the others, and a way to hang up. It retries until it has the first."""

        def start(left: float) -> tuple[Any, Iterator[Any], Callable[[], None]]:
            replies = method(request(), metadata=self.metadata)
            watchdog = Watchdog(self._timeout)
            watchdog.watch(replies.cancel)

            def close() -> None:
                watchdog.stop()
                replies.cancel()

            def rest() -> Iterator[Any]:
                try:
                    for reply in replies:
                        watchdog.feed()
                        yield reply
                        watchdog.feed()
                except grpc.RpcError as error:
                    raise translated(error, self._worker) from None
                finally:
                    close()

            try:
                first = next(replies)
            except BaseException:
                close()
                raise
            if not watched:
                watchdog.stop()
            return first, rest(), close

        return self.retrying(start)
