"""Where a client stands with a store: what it puts in each header."""

import threading

from zch.shard.interface import Header, Redirect, Version

NO_VERSION = Version(0, 0, 0)


class Position:
    def __init__(self) -> None:
        self.identity = ""
        self.epoch = 0  # Above 0 while this client is the writer.
        self.on_replicas = False  # Their versions are labels, with no order.
        self._version = NO_VERSION
        self._advancing = threading.Lock()
        # For each move, the new workers' first version and the one that it continues.
        self._left_at: dict[Version, Version] = {}

    @property
    def version(self) -> Version:
        """The latest that this client knows to be committed."""
        return self._version

    def header(self) -> Header:
        return Header(self.identity, self.epoch, self._version)

    def advance(self, version: Version) -> None:
        """Under a lock, or a lookup could undo a step that another thread takes meanwhile."""
        if version != self._version:
            with self._advancing:
                self._version = version if self.on_replicas else max(self._version, version)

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
