"""Where a client stands with a store: what it puts in each header."""

import threading
from typing import NamedTuple, Protocol

from zch.shard.interface import Claim, Header, Redirect, ShardHandle, Version

NO_VERSION = Version(0, 0, 0)


class Versioned(Protocol):
    """A shard's reply to a read."""

    @property
    def version(self) -> Version: ...


class Reached(NamedTuple):
    """The save that a client last read from replicas, and those known to have got there."""

    version: Version
    replicas: frozenset[ShardHandle]
    left: tuple[Version, ...] = ()  # The saves that it has read before, the latest last.


class Position:
    def __init__(self) -> None:
        self.identity = ""
        self.epoch = 0  # Above 0 while this client is the writer.
        self.claim: Claim | None = None
        self.on_replicas = False  # Their versions are labels, with no order.
        self._version = NO_VERSION
        self.reached = Reached(NO_VERSION, frozenset())
        self._advancing = threading.Lock()
        # For each move, the new workers' first version and the one that it continues.
        self._left_at: dict[Version, Version] = {}

    @property
    def version(self) -> Version:
        """The latest that this client knows to be committed."""
        return self._version

    def header(self) -> Header:
        return Header(self.identity, self.epoch, self._version, self.claim)

    def advance(self, version: Version) -> None:
        """Under a lock, or a lookup could undo a step that another thread takes meanwhile."""
        if version != self._version:
            with self._advancing:
                if not self.on_replicas:
                    self._version = max(self._version, version)
                elif not self.reached.replicas:  # From the first read on, only `reach` moves it.
                    self._version = version

    def reach(self, before: Reached, now: Reached) -> bool:
        """False if another thread has gone on to another save, which may be the earlier one."""
        with self._advancing:
            if self.reached.version == now.version:
                now = now._replace(replicas=now.replicas | self.reached.replicas)
            elif self.reached.version != before.version:
                return False
            self.reached, self._version = now, now.version
            return True

    def is_at(self, version: Version) -> bool:
        """Whether the store holds the state of that version, here or since a move."""
        return version == self._version or self._left_at.get(self._version) == version

    def carried(self, epoch: int) -> int:
        """What has become of a writer's epoch: each move during it raised it by one."""
        while epoch and any(arrival.epoch == epoch + 1 for arrival in list(self._left_at)):
            epoch += 1
        return epoch

    def take_epoch(self, epoch: int) -> None:
        """No move may be under way."""
        self.epoch = self.carried(epoch)

    def follow(self, redirect: Redirect) -> None:
        self._left_at[redirect.arrival] = self._left_at.get(redirect.version, redirect.version)
        self.identity, self.epoch = redirect.identity, self.carried(self.epoch)
        self.advance(redirect.arrival)
