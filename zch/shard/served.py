"""A worker's shard. It can also be rebuilt from a journal, and take either part in a resize."""

from collections.abc import Iterable, Iterator

from zch.core.records import Chunk, StoreState
from zch.errors import InvalidInput, Moved, OutOfStep, Unavailable
from zch.shard.contents import ShardTables, declared
from zch.shard.events import (
    Aborted,
    Committed,
    Completed,
    Declared,
    Event,
    Expected,
    Prepared,
    Received,
    rebuilding,
)
from zch.shard.interface import Header, Redirect, ResizeMessage, Selection, Version
from zch.shard.local import LocalShard
from zch.shard.ownership import Ownership


class ServedShard(LocalShard):
    # What is arriving, and will replace the contents.
    _intake: ShardTables | None = None
    _parcels = 0  # Taken under the current ticket.

    def events(self) -> Iterator[Event]:
        """What rebuilds this shard, which has served no call yet."""
        if self._contents is None:
            return iter([self.standing])
        stream = self._streams.open(self._contents, self._version, Selection())
        return rebuilding(self.standing, stream)

    def replay(self, events: Iterable[Event]) -> None:
        """Before the shard has its journal, and before it serves."""
        with self._allocating():
            for event in events:
                self._replay(event)
                # It all fitted once, but the estimates differ, and a full shard must recover too.
                self._limit_memory(None)
        self._limit_memory(self._max_memory)
        self._intake = None

    def _limit_memory(self, limit: int | None) -> None:
        for contents in filter(None, (self._contents, self._intake)):
            contents.budget.limit = limit

    def _replay(self, event: Event) -> None:
        match event:
            case Ownership():
                self._adopt(event)
            case Declared(seed, tables):
                contents = self._contents = self._contents or self._new_contents(
                    StoreState(seed, {})
                )
                contents.state = contents.servable(declared(contents.state, seed, tables))
            case Prepared(follows, step):
                self._catch_up(follows)
                self._intake = self._staged = None
                self._stage(step)
            case Committed(version) if self._staged and self._staged.version == version:
                self._commit_staged()
            case Aborted(version):
                self._discard(version)
            case Expected(state, amends):
                self._expect(state, amends)
            # A restore that a new writer overtook may go on arriving, and never completes.
            case Received(chunk) if self._intake is not None:
                self._take(chunk)
            case Completed(version) if self._intake is not None:
                if not self._is_being_filled:
                    self._intake.trim(allow_drop=True)
                self._stage_contents(version, self._intake)

    @property
    def _is_being_filled(self) -> bool:
        return bool(self.standing.source) and self._contents is None

    def _adopt(self, standing: Ownership) -> None:
        if standing.source and not standing.epoch:
            self._contents = self._staged = self._intake = None  # A resize begins to fill it.
            self._version = self._last_attempt = Version(0, 0, 0)
        self.standing = standing

    def _expect(self, state: StoreState, amends: bool) -> None:
        if amends and self._intake is not None:
            self._staged = None
            self._intake.move_on_to(state)
        else:
            self._intake = None  # Freed first.
            self._intake = self._new_contents(state)

    def _take(self, chunk: Chunk) -> None:
        assert self._intake is not None
        self._intake.amend(chunk)

    def begin_move(self, header: Header) -> int:
        """A ticket that voids those of earlier resizes."""
        with self._lock.writing():
            self._check(header)
            self._stand(ticket=self.standing.ticket + 1)
            return self.standing.ticket

    def move(self, header: Header, notice: Redirect, ticket: int, tables: int) -> bool:
        """Rank 0 decides: it gives False if the copy is out of date. The others are only told."""
        with self._lock.writing():
            self.standing.check_identity(header.identity)
            if self.standing.moved == notice:
                return True
            self.standing.check_not_moved()
            if self.rank == 0:
                if ticket != self.standing.ticket:
                    raise _overtaken()
                ours = self._version, self.standing.epoch, len(self._opened().state.tables)
                if (notice.version, notice.epoch, tables) != ours:
                    return False
            self._stand(moved=notice)
            self._streams.end_all(Moved(notice.message))
            return True

    def receive(self, parcel: ResizeMessage) -> None:
        with self._lock.writing(), self._allocating():
            if self._is_repeat(parcel):
                return
            if parcel.number == 0:
                self._make_ready(parcel)
            if isinstance(parcel.item, StoreState):
                event = Expected(parcel.item, amends=parcel.number > 0)
                self._expect(*event)
                self._record(event)
            elif self._intake is None:
                raise InvalidInput("a resize must send a state first")
            elif isinstance(parcel.item, Chunk):
                if self._staged is not None:
                    raise InvalidInput("a resize must send a state before further changes")
                self._take(parcel.item)
                self._record(Received(parcel.item))
            else:
                if parcel.item.step != self._intake.state.step or not parcel.item.epoch:
                    raise InvalidInput("a resize must end on an epoch, at the step of its state")
                self._stand(epoch=parcel.item.epoch, writer=parcel.writer)
                self._stage_contents(parcel.item, self._intake)
            self._parcels = parcel.number + 1

    def _is_repeat(self, parcel: ResizeMessage) -> bool:
        standing = self.standing
        ours = standing.source == parcel.source and self._is_being_filled
        if parcel.incarnation != standing.incarnation:
            raise _restarted()
        if not ours:
            empty = self._contents is None or not self._contents.state.tables
            if standing.source or standing.epoch or not empty:
                raise InvalidInput(
                    "it is not empty: it holds a store, or part of a copy of another. Start new "
                    "workers without --checkpoint, and with an empty --journal"
                )
        elif parcel.ticket < standing.ticket:
            raise _overtaken()
        elif parcel.ticket == standing.ticket:
            if parcel.number < self._parcels:
                return True
            if parcel.number > self._parcels or not self._parcels:
                raise _restarted()
            return False
        if parcel.number:
            raise _restarted()
        return False

    def _make_ready(self, parcel: ResizeMessage) -> None:
        standing = Ownership(
            self.standing.incarnation,
            identity=parcel.identity,
            ticket=parcel.ticket,
            source=parcel.source,
        )
        self._record(standing)
        self._adopt(standing)

    def _commit_staged(self) -> None:
        super()._commit_staged()
        self._intake = None

    def _check(self, header: Header, writes: bool = False) -> None:
        # Only the old workers' notice tells of the staged version, once they have switched.
        if self._is_being_filled:
            switched = self._staged is not None and header.version == self._staged.version
            if not switched or header.identity != self.standing.identity:
                raise Unavailable(
                    "zch resize is filling it. Connect to the old workers; if the command has "
                    "ended, run it again"
                )
        super()._check(header, writes)


def _restarted() -> OutOfStep:
    return OutOfStep("it was restarted in the middle of the copy; run zch resize again")


def _overtaken() -> OutOfStep:
    return OutOfStep("a later zch resize has taken over this store; let that one finish")
