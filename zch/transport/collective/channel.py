"""How the ranks keep in lockstep, and share their errors.

Every call begins with a *meeting*: one all-to-all of a fixed size, in which each rank names its
call, and tells each other one how much it is about to send. So any two calls can meet, and ranks
that make different ones find out. A rank that fails comes to a meeting too, and says so: whichever
meeting the others are in, they raise its error, and all are in lockstep again.
"""

import contextlib
import datetime
import itertools
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch

from zch import errors
from zch.core.ids import hash_text
from zch.core.native import Int64s
from zch.errors import InvalidInput, Unavailable, ZchError
from zch.transport.collective.backends import Backends, first_line
from zch.transport.collective.order import Order

T = TypeVar("T")

NUMBERS = 4  # That a meeting carries from each rank to each.
_READY, _WORKING, _FAILED = range(3)
_REPORT_BYTES, _FAREWELL_SECONDS = 4096, 2.0
_RESTART = "Start all ranks again, from the last save"


class _PerThread(threading.local):
    shared_errors = 0


class Channel:
    def __init__(self, backends: Backends, name: str) -> None:
        self.rank, self.size, self.timeout = backends.rank, backends.size, backends.timeout
        self.order = Order()
        self._gloo = backends.new_gloo(name)  # To drop it is to hang up.
        self._process, self._thread, self._why_broken = os.getpid(), _PerThread(), ""

    def check_usable(self) -> None:
        if os.getpid() != self._process:
            raise InvalidInput(
                "a store on a process group cannot be used in a forked child, such as a "
                "DataLoader's worker; look the rows up in the rank's own process"
            )
        if self._gloo is None:
            raise Unavailable(self._why_broken)

    def meet(self, topic: str, numbers: Any = 0) -> Int64s:
        """`numbers` has a line for each rank. Returns the line that each had for this one."""
        with self.order.turn():
            return self._meet(topic, numbers, None)

    @contextlib.contextmanager
    def sharing_errors(self, topic: str) -> Iterator[None]:
        """Surrounds work that comes before a meeting, and never work after a call's last."""
        before = self._thread.shared_errors
        try:
            yield
        except Exception as error:
            if self._thread.shared_errors == before and self._is_usable():
                with contextlib.suppress(Unavailable), self.order.turn():
                    self._meet(topic, 0, error)
            raise

    @contextlib.contextmanager
    def in_lockstep(self, topic: str) -> Iterator[None]:
        """Surrounds what a meeting has promised. A rank that cannot go through with it hangs up."""
        try:
            yield
        except BaseException as error:
            if self._gloo is not None:
                self._hang_up(f"{topic} broke off on this rank ({first_line(error)}). {_RESTART}")
            if isinstance(error, Exception):
                raise Unavailable(self._why_broken) from error
            raise

    def gather(self, topic: str, work: Callable[[], T], takes_long: bool = False) -> list[T]:
        """What `work` gave on each rank. It makes no collective call itself."""
        with self.order.turn():
            with self.sharing_errors(topic):
                with self._showing_life(topic) if takes_long else contextlib.nullcontext():
                    data = pickle.dumps(work(), pickle.HIGHEST_PROTOCOL)
                sizes = self.meet(topic, len(data))[:, 0].tolist()
            with self.in_lockstep(topic):
                # The ranks of a job trust each other, as in torch's own collectives of objects.
                return list(map(pickle.loads, self.swap(topic, [data] * self.size, sizes)))

    def on_first(self, topic: str, work: Callable[[], T]) -> T:
        """Rank 0 works, and all get its result."""
        results = self.gather(topic, work if self.rank == 0 else lambda: None, takes_long=True)
        return cast(T, results[0])

    def swap(self, topic: str, parts: Sequence[bytes], sizes: list[int]) -> list[memoryview]:
        """Sends a part to each rank, and takes one of a known size from each."""
        sent = torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8))
        taken = torch.from_numpy(array := np.empty(sum(sizes), np.uint8))
        self.all_to_all(topic, taken, sent, sizes, list(map(len, parts)))
        bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return [array.data[start:stop] for start, stop in bounds]

    def all_to_all(self, topic: str, *arguments: Any) -> None:
        """Of host memory. The arguments are those of Gloo's `alltoall_base`."""
        self.check_usable()
        try:
            self._gloo.alltoall_base(*arguments).wait()
        except RuntimeError as error:
            raise self.lost(topic, error) from None

    def lost(self, topic: str, cause: Exception) -> Unavailable:
        """Hangs up, as no one knows how far the others have got."""
        self._hang_up(
            f"a rank has died, has closed its store, or did not come to {topic} within "
            f"{self.timeout:g} s ({first_line(cause)}). Every rank must make that call. {_RESTART}"
        )
        return Unavailable(self._why_broken)

    def close(self) -> None:
        """Gloo drops what is unsent as it hangs up, so this gives the others a moment to come."""
        if self._is_usable():
            with contextlib.suppress(ZchError), self.order.turn():
                self._greet("close", _READY, 0, datetime.timedelta(seconds=_FAREWELL_SECONDS))
            self._hang_up("the store is closed")

    def _is_usable(self) -> bool:
        return self._gloo is not None and os.getpid() == self._process

    def _hang_up(self, reason: str) -> None:
        self._gloo, self._why_broken = None, reason

    def _meet(self, topic: str, numbers: Any, error: Exception | None) -> Int64s:
        while True:
            heard = self._greet(topic, _READY if error is None else _FAILED, numbers)
            topics, states = heard[:, :2].T.tolist()
            if _WORKING not in states:
                break
        if _FAILED in states or len(set(topics)) > 1:
            verdict = self._verdict(topic, error)
            self._thread.shared_errors += 1
            if error is None:
                raise verdict
        return heard[:, 2:]

    def _greet(self, topic: str, state: int, numbers: Any, *timeout: datetime.timedelta) -> Int64s:
        heard = np.empty_like(said := np.empty((self.size, 2 + NUMBERS), np.int64))
        said[:, :2], said[:, 2:] = (hash_text(topic) >> 1, state), numbers
        self.all_to_all(topic, torch.from_numpy(heard), torch.from_numpy(said), [], [], *timeout)
        return heard

    def _verdict(self, topic: str, error: Exception | None) -> ZchError:
        """All ranks come here together, and tell each other what they were about."""
        report = pickle.dumps((_cut(topic, 300), *_described(error))).ljust(_REPORT_BYTES)
        parts = self.swap(topic, [report] * self.size, [_REPORT_BYTES] * self.size)
        topics, kinds, messages = zip(*map(pickle.loads, parts), strict=True)
        for rank, kind in enumerate(kinds):
            if kind is not None:
                shared: ZchError = kind(f"on rank {rank}: {messages[rank]}")
                return shared
        usual = max(topics, key=topics.count)
        stray = next((rank for rank, own in enumerate(topics) if own != usual), -1) % self.size
        return InvalidInput(
            f"rank {stray} has come to {topics[stray]}, but rank {topics.index(usual)} to {usual}; "
            "every rank must make the same collective calls, in the same order"
        )

    @contextlib.contextmanager
    def _showing_life(self, topic: str) -> Iterator[None]:
        """The work may outlast the timeout, as a meeting at which anyone works is held again."""
        done = threading.Event()

        def show() -> None:
            with contextlib.suppress(Unavailable):  # The next meeting raises it again.
                while not done.wait(self.timeout / 4):
                    self._greet(topic, _WORKING, 0)

        (thread := threading.Thread(target=show, name="zch-life", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _described(error: Exception | None) -> tuple[type[ZchError] | None, str]:
    if error is None:
        return None, ""
    if isinstance(error, ZchError):
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return kind, _cut(str(error), 3000)
    return ZchError, _cut(f"{type(error).__name__}: {error}", 3000)


def _cut(text: str, most_bytes: int) -> str:
    return text.encode(errors="replace")[:most_bytes].decode(errors="ignore")
