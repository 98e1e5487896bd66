"""The writer's side of the step protocol: check, prepare everywhere, commit."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

from zch.client import rates, reads
from zch.client.agreement import prepared_everywhere
from zch.client.clock import Clock, checked_clock
from zch.client.session import Session
from zch.client.team import Team, brief
from zch.core.batch import Bags, Batch, HostBatch
from zch.core.change import Kind
from zch.core.gradients import Gradients, merged, replaced
from zch.core.routing import buckets_of_rank
from zch.core.schema import TableSet
from zch.errors import CheckpointError, InvalidInput, Moved, OutOfMemory, OutOfStep, ZchError, warn
from zch.shard.interface import Header, ShardHandle, ShardInfo, Version
from zch.shard.merge import squares_by_bucket
from zch.transport.proposal import Proposal

T = TypeVar("T")

STEP = "a step"


class StepOptions(NamedTuple):
    """As the user gave them."""

    lr: Any = None
    momentum: Mapping[str, Any] = {}
    clock: Any = None
    allow_clock_leap: bool = False


class Writer:
    """One call at a time. With several trainers, every call is collective."""

    def __init__(self, session: Session, team: Team) -> None:
        self._session, self._team = session, team
        self._transport, self._position = session.transport, session.position
        self._last_epoch = 0  # Kept while the position has none, after an unknown outcome.
        self._attempt = 0
        self._awaits_commit = False  # The last one went unanswered.
        self._clock = Clock()
        self._warned: set[str] = set()
        self.last_sent: Version | None = None
        self.told_step: int | None = None  # What `Store.step` last gave without an epoch.

    def step(self, proposal: Proposal, options: StepOptions) -> None:
        self._join_team()
        with self._refusing_together():
            if not self._position.epoch:
                # A call that is bound to be refused must not depose the writer.
                self._clock = Clock.read(self._session)
                _check_finite(self._checked(proposal, options))
                self.settle()
            checked = self._checked(proposal, options)
            # Workers look at every value anyway, so a lone trainer spares itself a pass.
            if not (self._transport.checks_values and self._team.alone):
                _check_finite(checked)
        try:
            self._send(checked)
        except InvalidInput:
            _check_finite(checked)  # It can say more than a worker.
            raise

    @contextlib.contextmanager
    def _refusing_together(self, measuring: bool = False) -> Iterator[None]:
        with self._transport.sharing_errors(STEP):
            try:
                yield
            except InvalidInput as error:
                self.refuse(error, measuring)

    def refuse(self, error: InvalidInput, measuring: bool = False) -> NoReturn:
        """Raises this trainer's error. Others that wait at the workers first hear of it there."""
        if not self._team.alone and self._transport.reaches_all:
            self._join_team()
            nothing = HostBatch(TableSet([]), Bags.unpooled([]), self._transport.world_size)
            refusal = Proposal(Kind.REMOVE, nothing, refusal=brief(error))
            with contextlib.suppress(InvalidInput):  # The workers' echo of it.
                self._measure(refusal) if measuring else self._send(refusal)
        raise error from None

    def _join_team(self) -> None:
        self._transport.check_open()
        if not self._position.epoch and not self._team.alone:
            self.settle()

    def _checked(self, proposal: Proposal, options: StepOptions) -> Proposal:
        """Against the tables and the clock as they are now."""
        if proposal.kind == Kind.UPDATE:
            proposal = self._with_rates(proposal, options)
        else:
            self._current_tables(proposal.batch)
        clock = checked_clock(options.clock)
        self._clock.check(self._session, clock, options.allow_clock_leap)
        return proposal._replace(clock=clock)

    def _current_tables(self, batch: Batch) -> TableSet:
        tables = self._session.select(batch.tables.names)
        if tables.names != batch.tables.names or tables.dims.data != batch.tables.dims.data:
            old = batch.tables.tables
            raise replaced(next(t.name for t in old if t.dim != self._session.table(t.name).dim))
        return tables

    def _with_rates(self, proposal: Proposal, options: StepOptions) -> Proposal:
        assert proposal.values is not None and proposal.counts is not None
        session, batch = self._session, proposal.batch
        tables = self._current_tables(batch)
        gradients = Gradients(batch, proposal.counts, proposal.values)
        # In a team, the workers also compare the rates of tables that this trainer does not use.
        named = options.lr.keys() if isinstance(options.lr, Mapping) else ()
        if not self._team.alone and (unused := [n for n in named if n not in tables.names]):
            tables = session.select([*tables.names, *unused])
            gradients = merged([gradients], tables.tables, batch.world_size)
        lr = rates.learning_rates(session, tables, options.lr)
        momentum = rates.momenta(tables, options.momentum)
        return Proposal(
            Kind.UPDATE, gradients.batch, gradients.sums, gradients.counts, lr, momentum
        )

    def _send(self, proposal: Proposal) -> None:
        transport, position = self._transport, self._position
        number, clock_before, sent = position.version.step + 1, self._clock, None
        self._attempt += 1

        def attempt() -> None:
            nonlocal sent
            rejected = None
            if sent is None or not position.is_at(sent):  # Else it moved with the step in it.
                header = position.header()
                sent = self.last_sent = Version(header.epoch, self._attempt, number)
                parts = proposal.routed(transport.world_size).parts(sent, self._team.trainer)
                with self._preparing(header, sent):
                    rejected = transport.prepare(header, parts)
            self._clock = clock_before.after(number, proposal.clock)
            if not position.is_at(sent):
                self._commit(sent, rejected)

        try:
            self._following(attempt)
        except (KeyboardInterrupt, SystemExit):
            # It may have struck just after the last shard had prepared.
            if sent is not None and not position.is_at(sent):
                position.epoch = 0
            raise

    @contextlib.contextmanager
    def _preparing(self, header: Header, version: Version) -> Iterator[None]:
        try:
            with self._doubting_silence():
                yield
        except Moved:
            raise
        except BaseException:
            if self._position.epoch:  # It was refused, so this only frees memory.
                with contextlib.suppress(ZchError):
                    self._transport.each(lambda shard: shard.abort(header, version))
            raise

    def _commit(self, version: Version, replies: list[Mapping[str, int]] | None = None) -> None:
        """A transport that has committed within the prepare has given the `replies`."""
        self._position.advance(version)  # From here on, any call of ours implies the commit.
        if replies is None:
            self._awaits_commit = True
            replies = self._transport.commit(self._position.header())
        self._awaits_commit = False
        for name in sorted({name for reply in replies for name in reply} - self._warned):
            self._warned.add(name)
            warn(
                f"table {name!r} is full: {sum(reply.get(name, 0) for reply in replies):,} new IDs "
                "were rejected, and keep their initial vectors. Raise its capacity; stats() "
                "counts further rejections",
            )

    def confirm(self) -> None:
        """Repeats a commit that went unanswered, so that the position tells if its step stands.

        It may not: a resize that switches before any commit has arrived leaves the step behind.
        """
        transport, position = self._transport, self._position
        if not (self._awaits_commit and position.epoch):
            return
        before = position.version
        # Rank 0 decides a switch, so its commit is enough.
        transport.following(lambda: transport.shards[0].commit(position.header()._replace(epoch=0)))
        if not position.is_at(before):
            self._clock = Clock.read(self._session)
        self._awaits_commit = False

    def gradient_norm(self, gradients: Gradients) -> float:
        """The norm of the gradients that a step would apply, the same at every world size."""
        self._join_team()
        batch, counts, sums = gradients
        with self._refusing_together(measuring=True):
            proposal = Proposal(Kind.UPDATE, batch, sums.added_up(), counts)
            _check_finite(proposal := self._with_rates(proposal, StepOptions(lr=0)))
        if self._team.alone:
            names, size = batch.tables.names, batch.world_size
            squares = [
                squares_by_bucket(share, sums.part(rank), names, buckets_of_rank(rank, size))
                for rank, share in enumerate(batch.shares)
            ]
        else:
            squares = self._measure(proposal)
        return math.sqrt(math.fsum(square for part in squares for square in part))

    def _measure(self, proposal: Proposal) -> list[list[float]]:
        transport, position = self._transport, self._position
        self._attempt += 1

        def attempt() -> list[list[float]]:
            version = Version(position.epoch, self._attempt, position.version.step + 1)
            parts = proposal.routed(transport.world_size).parts(version, self._team.trainer)
            return transport.measure(position.header(), parts)

        with self._doubting_silence():
            return transport.following(attempt)

    def replace(
        self, step: int | None, prepare: Callable[[ShardHandle, Header, Version], None]
    ) -> None:
        """Replaces all that the shards hold, in a new epoch. Only the leader's `prepare` runs.

        With no `step`, it is the next one, and a writer that has been deposed is refused.
        """
        self.settle(take_over=step is not None)
        number = self._position.version.step + 1 if step is None else step
        self._attempt += 1

        def attempt() -> Version:
            transport, header = self._transport, self._position.header()
            version = Version(header.epoch, self._attempt, number)
            with self._preparing(header, version):
                transport.collect(
                    "restore", lambda: transport.each(lambda s: prepare(s, header, version))
                )
            self._commit(version)
            return version

        with self._doubting_silence():
            version = self._team.lead("restore", lambda: self._following(attempt))
            self._position.advance(Version(*version))
        self._session.refresh(rates_of={})
        self._clock = Clock.read(self._session)

    @property
    def in_doubt(self) -> bool:
        """Whether the outcome of a write is unknown."""
        return self._last_epoch > 0 and not self._position.epoch

    @contextlib.contextmanager
    def _doubting_silence(self) -> Iterator[None]:
        """After anything but an answer, the writer gives up its epoch, and so is in doubt."""
        try:
            yield
        except (InvalidInput, OutOfMemory, OutOfStep, CheckpointError):
            raise
        except BaseException:
            self._position.epoch = 0
            raise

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
            return self._transport.following(attempt)
        finally:
            if moved:
                self._position.epoch = 0

    def would_depose(self) -> bool:
        """Whether to settle might take the store from another client."""
        infos = self._session.describe()
        return any(info.epoch > self._position.carried(self._last_epoch) for info in infos)

    def settle(self, take_over: bool = False) -> None:
        """The one way to become the writer, and the one way out of an unknown outcome.

        It claims a new epoch, so that nothing older can still arrive. Then it commits a step that
        all shards have prepared, and discards any other.
        """
        transport, position = self._transport, self._position
        position.epoch = 0
        epoch, version, *clock = self._team.lead(
            "claim", lambda: transport.following(lambda: self._claim(take_over))
        )
        self._last_epoch, self._attempt, self._clock = epoch, 0, Clock(*clock)
        transport.following(lambda: position.take_epoch(epoch))
        position.advance(Version(*version))

    def _claim(self, take_over: bool) -> tuple[int, Version, int, bool]:
        """The result goes to the other trainers, and released ones read it in this shape."""
        transport, position = self._transport, self._position
        epoch = position.carried(self._last_epoch) + 1
        resumes_from = None if take_over or self._last_epoch else self.told_step
        # A writer that comes back from an unknown outcome must not depose its successor.
        if take_over or not self._last_epoch:
            epoch = 1 + max(info.epoch for info in transport.each(lambda shard: shard.describe()))
        header = position.header()._replace(epoch=epoch)

        def claim(shard: ShardHandle) -> ShardInfo:
            info = shard.claim(header, transport.writer_name)
            self._last_epoch = epoch
            return info

        infos = transport.first_then_rest(claim)
        self._session.adopt(infos)
        if (prepared := prepared_everywhere(infos)) is not None:
            position.advance(prepared)
        header = header._replace(version=position.version)

        def finish(rank: int) -> None:
            shard, staged = transport.shards[rank], infos[rank].staged
            if staged == header.version:
                shard.commit(header)
            elif staged is not None:
                shard.abort(header, staged)

        transport.each(finish, range(len(infos)))
        if resumes_from not in (None, header.version.step):
            landed = all(info.staged == header.version for info in infos)
            _report_overtaken(resumes_from, header.version.step, landed)
        status = reads.statuses(self._session, with_tables=False)[0]
        return epoch, status.version, status.clock, status.own_clock


def _check_finite(proposal: Proposal) -> None:
    if proposal.counts is None or proposal.values is None:  # Only an update has both.
        return
    for name, first in (
        Gradients(proposal.batch, proposal.counts, proposal.values).not_finite().items()
    ):
        raise InvalidInput(
            f"table {name!r}: the gradient of ID {first} is not finite (NaN or infinity), so the "
            "step was refused. Lower the learning rate or use a GradScaler; to skip the batch, "
            "call zero_grad() on the StoreOptimizer"
        ) from None


def _report_overtaken(told: int | None, step: int, landed_now: bool) -> None:
    """Or a trainer that resumes from `Store.step` would apply a batch a second time, unawares."""
    if landed_now:
        raise OutOfStep(
            f"step {step} of an earlier writer arrived after store.step had given {told}; read "
            "store.step again, and resume from there"
        )
    # Only a warning, as a client may well read the step long before it takes over.
    warn(
        f"store.step gave {told}, but another writer has since taken the store to step {step}, and "
        "this write follows that. To resume a run, stop its earlier trainers before you read it"
    )
