"""How a resize slows or pauses training. A hold only buys time; no guarantee rests on it."""

import asyncio
import contextlib
import time
from collections.abc import Iterator


class Holds:
    """Lives on the event loop's thread."""

    def __init__(self) -> None:
        self._pauses: dict[object, float] = {}
        self._changed = asyncio.Event()

    @contextlib.contextmanager
    def holding(self, pause: float) -> Iterator[None]:
        self._pauses[hold := object()] = pause
        try:
            yield
        finally:
            self._pauses.pop(hold, None)
            self._wake()

    def release_all(self) -> None:
        self._pauses.clear()
        self._wake()

    async def wait(self) -> None:
        came = time.monotonic()
        while (left := came + max(self._pauses.values(), default=0) - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), left)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
