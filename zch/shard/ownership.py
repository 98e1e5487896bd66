"""Who a shard is, and whose calls it takes."""

import functools
import secrets
from dataclasses import dataclass, field

from zch.core.history import author_from
from zch.core.records import StoreState
from zch.errors import Moved, OutOfStep
from zch.shard.interface import Claim, Header, Redirect, ShardInfo, Version

# The way out when workers no longer hold one store. A journal that stays would be replayed again.
START_AFRESH = "stop all workers, move their journals away, and start them from one checkpoint"

_author = functools.lru_cache(maxsize=16)(author_from)


@dataclass(frozen=True)
class Ownership:
    incarnation: str = field(default_factory=lambda: secrets.token_hex(16))
    origin: str = ""
    identity: str = ""
    provisional: bool = False
    epoch: int = 0
    writer: str = ""
    ticket: int = 0  # Of the latest resize, from this shard or into it.
    source: str = ""  # The identity of the store that a resize has moved here, or is moving.
    moved: Redirect | None = None

    def author(self, process: int = False) -> str:
        """The writer's name in the history. Only an embedded shard gives its process."""
        return _author(self.writer, self.epoch, process)

    @property
    def claim(self) -> Claim | None:
        return Claim(self.epoch, self.author()) if self.epoch else None

    def check(self, header: Header, writes: bool = False) -> None:
        if header.identity != self.identity or not self.identity or self.moved:
            self.check_identity(header.identity)
            self.check_not_moved()
        if writes and header.epoch == 0:
            raise OutOfStep("a writer must claim an epoch before its first step")
        if header.epoch not in (0, self.epoch):
            raise self.other_writer()

    def describe(
        self,
        rank: int,
        world_size: int,
        state: StoreState | None,
        version: Version,
        staged: Version | None,
    ) -> ShardInfo:
        return ShardInfo(
            rank,
            world_size,
            self.incarnation,
            self.origin,
            self.identity,
            state,
            self.epoch,
            version,
            staged,
            self.provisional,
            self.moved,
            claim=self.claim,
        )

    def check_identity(self, identity: str) -> None:
        if not self.identity or identity != self.identity:
            raise OutOfStep(
                "it does not hold this client's store: it was restarted without its --journal, or "
                f"belongs to another. To go on, {START_AFRESH}; then connect again"
            )

    def check_not_moved(self) -> None:
        if self.moved is not None:
            raise Moved(self.moved.message)

    def other_writer(self) -> OutOfStep:
        return OutOfStep(
            f"another writer has taken over the store (epoch {self.epoch}). Stop one of the two; "
            "trainers of one job pass rank= and trainers=. To take over, connect again"
        )
