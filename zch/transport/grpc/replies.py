"""The replies to a call that has no thread of its own."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import grpc


class Replies:
    """gRPC frees such a call, and its connection, only once it has been read to its end."""

    def __init__(self, call: Any) -> None:
        self._call, self._has_more = call, True

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        # Whatever this raises is the end. After Ctrl-C, it would be unsafe to read on.
        self._has_more = False
        reply = next(self._call)
        self._has_more = True
        return reply

    def only(self) -> Any:
        reply, *_ = self  # The status comes after it.
        return reply

    def abandon(self) -> None:
        """What is left is read in the background. The call's timeout or its connection ends it."""
        if self._has_more:
            self._has_more = False
            threading.Thread(target=self._drain, name="zch-drain", daemon=True).start()

    def _drain(self) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):  # The latter if the channel is closed.
            for _ in self._call:
                pass
