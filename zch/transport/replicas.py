"""A read from replicas: it sees one save, and none earlier than the client's reads before it.

Versions of replicas have no order, as a checkpoint may be rolled back. But each replica takes the
saves in the checkpoint's order. So once all replicas have reached a save, whatever one of them has
as its newest is that save or a later one. A client therefore goes on to another save only when all
replicas can answer at it, also those that own none of the read's IDs.

It goes on without a replica only if that one is down, or if the last save can no longer be read.
Reads that need that replica then wait until it has caught up.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

from zch.core.rows import Missing
from zch.core.schema import TableSet
from zch.errors import Unavailable, ZchError
from zch.shard.interface import Header, ShardHandle, Version
from zch.transport import deadlines
from zch.transport.position import NO_VERSION, Reached, Versioned
from zch.transport.retry import attempts

if TYPE_CHECKING:
    from zch.transport.transport import Transport

V = TypeVar("V", bound=Versioned)
# Asks some shards at once. Even if it raises, it has put in the replies of those that answered.
Ask: TypeAlias = Callable[[Sequence[ShardHandle], Header, dict[ShardHandle, V]], None]

# A replica that the read does not need counts as down after so long.
_BYSTANDER_SECONDS = 0.5
_MOST_SAVES_LEFT = 256


class ReplicaRead(Generic[V]):
    """It fills `replies` with one from each of the `owners`."""

    def __init__(
        self,
        transport: "Transport",
        ask: Ask[V],
        owners: Sequence[ShardHandle],
        replies: dict[ShardHandle, V],
        discard: Callable[[V], object],
    ) -> None:
        self._transport, self._position = transport, transport.position
        self._ask, self._owners, self._replies, self._discard = ask, owners, replies, discard
        self._deadline = deadlines.current(transport.timeout)
        # Where each replica last answered, for those that have in this attempt.
        self._at: dict[ShardHandle, Version] = {}

    def run(self) -> None:
        for _ in attempts(self._deadline.left()):
            last, self._at = self._position.reached, {}
            self._ask_owners(NO_VERSION)
            if last.replicas and self._owners_are_at(last.version):
                return
            self._ask_bystanders(
                [s for s in self._transport.shards if s not in self._at], NO_VERSION
            )
            newest = {s: self._at[s] for s in self._transport.shards if s in self._at}
            if self._agree(last, newest):
                return
        slowest = min(self._owners, key=lambda shard: newest[shard].step)
        raise Unavailable(
            f"the replicas were not at one save within {self._transport.timeout:g} s: "
            f"{slowest.name} is at step {newest[slowest].step}; see its log, and that all follow "
            "one checkpoint"
        )

    def _agree(self, last: Reached, newest: dict[ShardHandle, Version]) -> bool:
        for version, needs_all in self._choices(last, newest):
            self._ask_owners(version)
            # Also for the last save, as a replica keeps one for as long as it is asked for.
            others = [s for s, at in self._at.items() if at != version and s not in self._replies]
            self._ask_bystanders(others, version)
            there = frozenset(shard for shard, at in self._at.items() if at == version)
            if self._owners_are_at(version) and (len(there) == len(self._at) or not needs_all):
                is_new = version != last.version
                left = (*last.left, last.version)[-_MOST_SAVES_LEFT:]
                return not is_new or self._position.reach(last, Reached(version, there, left))
        return False

    def _choices(
        self, last: Reached, newest: dict[ShardHandle, Version]
    ) -> Iterator[tuple[Version, bool]]:
        """The saves to try, best first, each with whether the bystanders must have it too.

        Say the client has read save 5 from replicas A and B, and A now has 7 and B has 6. Then it
        tries 6 on both, 7 on both, and 5. Only then does it go on without a bystander.
        """
        later = [v for shard, v in newest.items() if not last.replicas or shard in last.replicas]
        if not later:
            # Any other replica may be behind, or at a save that a rollback has undone.
            later = [
                v for v in newest.values() if v.step > last.version.step and v not in last.left
            ]
        # The slowest replica's comes first, as the others keep some earlier saves.
        later = sorted(set(later) - {last.version}, key=lambda version: (version.step, version))
        lagging = last.version in newest.values() and bool(last.replicas)
        if not lagging:  # Else one replica has nothing newer, so not all can have.
            yield from ((version, True) for version in later)
        if last.replicas:
            yield last.version, False
        if len(newest) > len(self._owners):
            yield from ((version, False) for version in later)

    def _owners_are_at(self, version: Version) -> bool:
        return all(self._at[shard] == version for shard in self._owners)

    def _ask_owners(self, version: Version) -> None:
        """A replica that lacks the version, or is named none, answers at its newest."""
        asked = [shard for shard in self._owners if self._at.get(shard) != version]
        for shard in asked:
            if shard in self._replies:
                self._discard(self._replies.pop(shard))
        self._ask(asked, Header(self._position.identity, 0, version), self._replies)
        self._at |= {shard: self._replies[shard].version for shard in asked}

    def _ask_bystanders(self, shards: Sequence[ShardHandle], version: Version) -> None:
        """With a lookup of no IDs."""
        if not shards:
            return
        header = Header(self._position.identity, 0, version)
        nothing = TableSet([]).empty_share

        def ask(shard: ShardHandle) -> None:
            self._at.pop(shard, None)
            with contextlib.suppress(ZchError):
                self._at[shard] = shard.lookup(header, nothing, Missing.NO_ROWS).version

        patience = deadlines.Deadline(min(_BYSTANDER_SECONDS, self._deadline.left() / 4))
        patience.run(lambda: self._transport.each(ask, shards))
