"""The writer's side of the step protocol: claim, prepare everywhere, commit."""

import contextlib
import math
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from zch.client import reads
from zch.client.agreement import decided
from zch.client.fleet import Fleet
from zch.client.team import Team, brief
from zch.core.native import Int32s
from zch.core.routing import ALL_BUCKETS
from zch.errors import CheckpointError, InvalidInput, Moved, OutOfMemory, OutOfStep, ZchError, warn
from zch.shard.contents import next_clock
from zch.shard.interface import Change, Header, Kind, Shard, ShardInfo, Step, Version
from zch.shard.merge import measure
from zch.transport.grpc.remote import RemoteShard

T = TypeVar("T")

# A clock that grows more than this many times over, in one step, is suspect.
_LEAP_FACTOR = 100
_LEAP_TICKS = 100_000


@dataclass(frozen=True)
class Proposal:
    """One trainer's checked input for a step. Each change is ordered by bucket."""

    changes: Mapping[str, tuple[Change, Int32s]] = field(default_factory=dict)
    clock: int | None = None
    allow_clock_leap: bool = False


class Writer:
    """One call at a time. With several trainers, every call is collective."""

    def __init__(self, fleet: Fleet, team: Team) -> None:
        self._fleet, self._team = fleet, team
        self._name = secrets.token_hex(16)
        self._last_epoch = 0  # Kept while `fleet.epoch` is 0 after an unknown outcome.
        self._attempt = 0
        self.last_sent: Version | None = None
        self._clock, self._own_clock = 0, False
        self._warned: set[str] = set()

    def step(self, kind: Kind, propose: Callable[[], Proposal]) -> None:
        proposal, refusal = self._checked(propose)
        fleet, number, sent = self._fleet, self._fleet.version.step + 1, None
        self._attempt += 1

        def send() -> None:
            nonlocal sent
            if sent is not None and fleet.is_at(sent):  # The store moved with the step in it.
                return
            version = sent = self.last_sent = Version(fleet.epoch, self._attempt, number)
            self._prepare(
                version,
                lambda shard, header: shard.prepare(
                    header, self._part(shard, kind, version, proposal, refusal)
                ),
            )
            self._note_clock(number, proposal)
            self._commit(version)

        with self._telling(refusal):
            self._following(send)
        self._note_clock(number, proposal)

    def _note_clock(self, step: int, proposal: Proposal) -> None:
        self._clock = next_clock(self._clock, self._own_clock, step, proposal.clock)
        self._own_clock |= proposal.clock is not None

    def _following(self, write: Callable[[], T]) -> T:
        """If the way to the new workers is lost, so is the outcome."""
        moved = False

        def attempt() -> T:
            nonlocal moved
            moved = False
            try:
                return write()
            except Moved:
                moved = True
                raise

        try:
            return self._fleet.following(attempt)
        finally:
            if moved:
                self._fleet.epoch = 0

    def gradient_norm(self, propose: Callable[[], Proposal]) -> float:
        """The norm of the gradients that `step` would apply, the same at every world size."""
        if self._team.alone:
            changes = propose().changes
            squares = measure((changes[name][0] for name in sorted(changes)), ALL_BUCKETS)
            return math.sqrt(math.fsum(squares))
        proposal, refusal = self._checked(propose)
        fleet = self._fleet
        self._attempt += 1

        def ask(shard: RemoteShard) -> list[float]:
            version = Version(fleet.epoch, self._attempt, fleet.version.step + 1)
            part = self._part(shard, Kind.UPDATE, version, proposal, refusal)
            return shard.measure(fleet.header(), part)

        with self._telling(refusal), self._outcome_known():
            parts = fleet.following(lambda: fleet.each(ask))
        return math.sqrt(math.fsum(square for part in parts for square in part))

    def replace(self, step: int, prepare: Callable[[Shard, Header, Version], None]) -> None:
        """Replaces all contents, under a new epoch. Only the leader's `prepare` runs."""
        self.claim(take_over=True)
        fleet = self._fleet
        self._attempt += 1

        def send() -> Version:
            version = Version(fleet.epoch, self._attempt, step)
            self._prepare(version, lambda shard, header: prepare(shard, header, version))
            self._commit(version)
            return version

        with self._outcome_known():
            fleet.advance(Version(*self._team.lead("restore", lambda: self._following(send))))
        fleet.refresh(keep_rates=False)
        self._read_clock()

    def _read_clock(self) -> None:
        status = reads.statuses(self._fleet, with_tables=False)[0]
        self._clock, self._own_clock = status.clock, status.own_clock

    def settle(self) -> None:
        """After an unknown outcome, a lone trainer finds out whether its step happened."""
        if self._last_epoch and not self._fleet.epoch and self._team.alone:
            self.claim()

    def settle_together(self) -> None:
        """The collective `settle`. The outcome may be unknown to only some of the trainers."""
        if any(self._team.exchange("settle", self._last_epoch > 0 and not self._fleet.epoch)):
            self.claim()

    def has_happened(self, sent: Version) -> bool:
        """Whether the last step that was sent stands. An unknown outcome is settled first."""
        if not self._fleet.epoch:
            self.claim()
        return self._fleet.is_at(sent)

    def would_depose(self) -> bool:
        """Whether a claim might take the store from another client."""
        infos = self._fleet.describe()
        return any(info.epoch > self._fleet.carried(self._last_epoch) for info in infos)

    def claim(self, take_over: bool = False) -> None:
        fleet = self._fleet
        fleet.epoch = 0
        epoch, version, self._clock, self._own_clock = self._team.lead(
            "claim", lambda: fleet.following(lambda: self._claim_shards(take_over))
        )
        self._last_epoch = epoch
        fleet.take_epoch(epoch)
        fleet.advance(Version(*version))
        self._attempt = 0

    def _claim_shards(self, take_over: bool) -> tuple[int, Version, int, bool]:
        fleet = self._fleet
        epoch = fleet.carried(self._last_epoch) + 1
        resumes_from = None if take_over or self._last_epoch else fleet.told_step
        # A writer that comes back from an unknown outcome must not depose its successor.
        if take_over or not self._last_epoch:
            epoch = 1 + max(info.epoch for info in fleet.each(lambda shard: shard.describe()))
        header = fleet.header()._replace(epoch=epoch)

        def claim(shard: Shard) -> ShardInfo:
            info = shard.claim(header, self._name)
            self._last_epoch = epoch
            return info

        infos = fleet.first_then_rest(claim)
        fleet.adopt(infos)
        fleet.advance(decided([(info.version, info.staged) for info in infos]))
        header = header._replace(version=fleet.version)

        def finish(rank: int) -> None:
            shard, staged = fleet.shards[rank], infos[rank].staged
            if staged == header.version:
                shard.commit(header)
            elif staged is not None:
                shard.abort(header, staged)

        fleet.each(finish, range(len(infos)))
        # Or a trainer that resumes from `Store.step` would apply that step's batch a second time.
        landed = all(info.staged == header.version for info in infos)
        if landed and resumes_from not in (None, header.version.step):
            raise OutOfStep(
                f"step {header.version.step} of an earlier writer arrived after store.step had "
                f"given {resumes_from}; read store.step again, and resume from there"
            )
        status = reads.statuses(fleet, with_tables=False)[0]
        return epoch, status.version, status.clock, status.own_clock

    def _checked(self, propose: Callable[[], Proposal]) -> tuple[Proposal, InvalidInput | None]:
        """A lone trainer's bad input raises at once. In a team, the others must hear of it."""
        self._fleet.check_open()
        if not self._fleet.epoch and not self._team.alone:
            self.claim()
        try:
            proposal = propose()
            if not self._fleet.epoch:
                tables = self._fleet.tables
                # A call that is bound to be refused must not depose the writer.
                self._read_clock()
                self._check_clock(proposal)
                self.claim()
                if self._fleet.tables != tables:
                    proposal = propose()
            self._check_clock(proposal)
        except InvalidInput as error:
            if self._team.alone:
                raise
            return Proposal(), error
        return proposal, None

    @contextlib.contextmanager
    def _telling(self, refusal: InvalidInput | None) -> Iterator[None]:
        """The trainer at fault raises its own error, not the workers' echo of it."""
        try:
            yield
        except InvalidInput as error:
            raise (refusal or error) from None

    def _check_clock(self, proposal: Proposal) -> None:
        clock = proposal.clock
        next_clock(self._clock, self._own_clock, self._fleet.version.step + 1, clock)
        if clock is None or proposal.allow_clock_leap or clock <= _LEAP_FACTOR * self._clock:
            return
        advance = clock - self._clock
        wiped = [
            table
            for table in self._fleet.tables.values()
            if table.ttl and advance > max(table.ttl, min(_LEAP_FACTOR * table.ttl, _LEAP_TICKS))
        ]
        stats = reads.stats(self._fleet) if wiped else {}
        for table in wiped:
            if rows := stats[table.name].rows:
                raise InvalidInput(
                    f"clock={clock} leaps from {self._clock}, and would expire all {rows:,} rows "
                    f"of table {table.name!r} (ttl={table.ttl}). Check its unit: milliseconds "
                    "among seconds? If it is right, pass allow_clock_leap=True"
                )

    def _part(
        self,
        shard: Shard,
        kind: Kind,
        version: Version,
        proposal: Proposal,
        refusal: InvalidInput | None,
    ) -> Step:
        changes = {}
        for name in sorted(proposal.changes):
            change, bucket_starts = proposal.changes[name]
            share = reads.share_of(shard, bucket_starts)
            # In a team an empty share goes too, so that every worker compares the learning rates.
            if share.stop > share.start or not self._team.alone:
                changes[name] = change[share]
        reason = brief(refusal) if refusal else ""
        return Step(kind, version, proposal.clock, changes, self._team.seat, reason)

    @contextlib.contextmanager
    def _outcome_known(self) -> Iterator[None]:
        """After anything but an answer, the next write claims again, which settles the step."""
        try:
            yield
        except (InvalidInput, OutOfMemory, OutOfStep, CheckpointError):
            raise
        except BaseException:
            self._fleet.epoch = 0
            raise

    def _prepare(self, version: Version, prepare: Callable[[Shard, Header], None]) -> None:
        fleet, header = self._fleet, self._fleet.header()
        try:
            with self._outcome_known():
                fleet.each(lambda shard: prepare(shard, header))
        except Moved:
            raise
        except BaseException:
            # After a refusal this only frees memory. In one process nothing is ever unknown.
            if fleet.epoch or not fleet.remote:
                with contextlib.suppress(ZchError):
                    fleet.each(lambda shard: shard.abort(header, version))
            raise

    def _commit(self, version: Version) -> None:
        fleet = self._fleet
        fleet.advance(version)  # From here on, any call of ours implies the commit.
        header = fleet.header()
        replies = fleet.each(lambda shard: shard.commit(header))
        for name in sorted({name for reply in replies for name in reply} - self._warned):
            self._warned.add(name)
            warn(
                f"table {name!r} is full: {sum(reply.get(name, 0) for reply in replies):,} new IDs "
                "were rejected, and keep their initial vectors. Raise its capacity; stats() "
                "counts further rejections",
            )
