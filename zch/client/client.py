"""`Client`: all that can be done with a store, in NumPy. All of zch's faces share it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from zch.checkpoint.files import PathLike
from zch.checkpoint.reader import Checkpoint, open_checkpoint
from zch.checkpoint.reshard import verify
from zch.client import reads, saving
from zch.client.background_save import BackgroundSave
from zch.client.prefetching import Prefetches
from zch.client.same_start import CHECKPOINT, check_same_start
from zch.client.saving import Save, SaveOrder
from zch.client.session import Session
from zch.client.team import OPEN_CHECKPOINT, Team
from zch.client.turns import Turns
from zch.client.writer import STEP, StepOptions, Writer
from zch.core.batch import Bags, HostBatch
from zch.core.change import Kind, check_state_signs
from zch.core.declarations import to_json
from zch.core.digest import canonical_json
from zch.core.gradients import Gradients
from zch.core.ids import hash_text
from zch.core.native import Bools, Floats, Int64s, core
from zch.core.pooling import DeferredSums
from zch.core.records import StoreState
from zch.core.rows import Missing
from zch.errors import InvalidInput
from zch.shard.interface import Header, ShardHandle, TablesChange, TrainerRank, Version
from zch.tables import Table, Tables, by_name
from zch.transport import deadlines
from zch.transport.proposal import Proposal
from zch.transport.transport import B, Lookup, Transport

T = TypeVar("T")
P = ParamSpec("P")

_LONE_TRAINER = TrainerRank()


def _in_turn(
    method: Callable[Concatenate["Client", P], T],
) -> Callable[Concatenate["Client", P], T]:
    """The method waits for other threads' calls, and has one deadline for that and all it does."""

    @functools.wraps(method)
    def waiting(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return client._turns.take(lambda: method(client, *args, **kwargs))

    return waiting


class Client:
    """Lookups may run on many threads; the other calls take turns."""

    def __init__(self, transport: Transport, trainer: TrainerRank = _LONE_TRAINER) -> None:
        self.transport, self.session = transport, Session(transport, needs_batches=True)
        self.team = Team(transport, trainer)
        self._writer = Writer(self.session, self.team)
        self._background: BackgroundSave | None = None
        self._turns, self._prefetches = Turns(transport), Prefetches(transport)
        # The learning rates that the last `restore` was given, which an optimizer may follow.
        self.restored_rates: dict[str, float] = {}
        # Raises if this client must not write. Under torch.distributed, `Store` sets it.
        self.check_may_write: Callable[[], None] = lambda: None
        # What higher layers keep with the store, each under its own key.
        self.extensions: dict[object, Any] = {}

    @property
    def tables(self) -> Tables:
        return self.session.schema.tables

    @property
    def world_size(self) -> int:
        return self.transport.world_size

    @_in_turn
    def current_step(self) -> int:
        self._writer.confirm()
        if self._writer.in_doubt and self.team.alone:
            self._writer.settle()
        if not self.session.position.epoch:
            self._writer.told_step = reads.settled_step(self.session)
        return self.session.position.version.step

    def batch(self, tables: Iterable[str], bags: Bags) -> HostBatch:
        """Deduplicates and routes a call's IDs. `tables` has a name per feature."""
        return HostBatch(self.session.select(tables), bags, self.world_size)

    @contextlib.contextmanager
    def lookup(
        self, batch: B, missing: Missing = Missing.INITIAL, placing: bool = False
    ) -> Iterator[Lookup[B]]:
        """The distinct IDs' rows, all of one step. Pool or copy them within the block."""
        with self.transport.reading():
            yield reads.lookup(self.session, batch, missing, placing)

    def contains(self, table: str, ids: Int64s) -> Bools:
        with self.checking_lookup():
            batch = self.batch([table], Bags.unpooled([ids]))
        with self.lookup(batch, Missing.NO_ROWS) as found:
            return found.batch.by_position(found.flags())

    @_in_turn
    def in_background(self, read: Callable[[], T], future: "Future[T]") -> None:
        """Runs a lookup on another thread. This client's next write waits for it."""
        self._prefetches.start(read, future)

    @contextlib.contextmanager
    def checking_input(self) -> Iterator[None]:
        """Surrounds the checks of a step's arguments, so that other trainers hear of bad ones."""
        self.check_may_write()
        with self.transport.sharing_errors(STEP):
            try:
                yield
            except InvalidInput as error:
                self._refuse(error)

    def checking_lookup(self) -> contextlib.AbstractContextManager[None]:
        """The same for a lookup's, where that is collective."""
        return self.transport.sharing_errors("a lookup")

    @_in_turn
    def claim(self) -> None:
        """Becomes the writer now, rather than at the first step."""
        self._writer.settle()

    @_in_turn
    def _refuse(self, error: InvalidInput) -> None:
        with self._writing():
            self._writer.refuse(error)

    def update(self, gradients: Gradients, options: StepOptions) -> None:
        batch, counts, sums = gradients
        self._step(Proposal(Kind.UPDATE, batch, sums, counts), options)

    def assign(
        self, table: Table, ids: Int64s, weights: Floats, state: Floats | None, options: StepOptions
    ) -> None:
        with self.checking_input():
            if not all(core.all_finite(rows) for rows in (weights, state) if rows is not None):
                raise InvalidInput(
                    f"table {table.name!r}: the rows to assign hold NaN or infinity; "
                    "pass finite ones"
                )
            batch = self.batch([table.name], Bags.unpooled([ids]))
            if (distinct := batch.native).ids.size != ids.size:
                raise InvalidInput(
                    f"table {table.name!r}: ID {distinct.ids[distinct.counts.argmax()]} is "
                    "duplicated; assign takes each ID once"
                )
            if state is not None:
                check_state_signs(table, state)
                state = state[batch.first_sources()]
        in_order = DeferredSums(batch, [weights]).added_up()  # Each is a sum of one.
        self._step(Proposal(Kind.ASSIGN, batch, in_order, state=state), options)

    @_in_turn
    def remove(self, table: Table, ids: Int64s, purge: bool = False) -> None:
        batch = self.batch([table.name], Bags.unpooled([ids]))
        self._step(Proposal(Kind.REMOVE, batch), StepOptions())
        if purge and self.transport.may_lose_steps:  # Only workers have journals.
            self.team.lead("purge", lambda: self.transport.following(self._purge))

    def _purge(self) -> None:
        header = self.session.position.header()
        self.transport.each(lambda shard: shard.purge(header))

    @_in_turn
    def create(self, table: Table) -> None:
        """The table is declared first. If the step then fails, it stays, with no records."""
        transport, session = self.transport, self.session
        with self._writing():
            self._agree_on("create", to_json(table))
            session.refresh()
            if any(self.team.exchange("create", table.name in self.tables)):
                raise InvalidInput(f"there is a table {table.name!r} already; alter it, or drop it")
            with transport.sharing_errors("create"):
                tables = {**self.tables, table.name: table}
                transport.patiently("create", lambda: session.open(tables, session.schema.seed))
            nothing = Proposal(Kind.REMOVE, self.batch([], Bags.unpooled([])))
            self._writer.step(nothing, StepOptions())

    @_in_turn
    def change_tables(self, change: TablesChange) -> None:
        def prepare(shard: ShardHandle, header: Header, version: Version) -> None:
            shard.prepare_tables(header, version, change)

        with self._writing():
            forms = [to_json(table) for table in change.tables.values()]
            self._agree_on("alter or drop", [forms, change.dropped, change.allow_drop])
            ours = {**self.tables, **change.tables}
            self._writer.replace(None, prepare)
            self.session.refresh(rates_of=ours)
            self.restored_rates |= {name: t.optimizer.lr for name, t in change.tables.items()}

    def _agree_on(self, call: str, arguments: object) -> None:
        hashes = self.team.exchange(call, hash_text(canonical_json(arguments).decode()))
        for rank, other in enumerate(hashes):
            if other != hashes[0]:
                raise InvalidInput(
                    f"trainers 0 and {rank} have other arguments for {call}; give all the same"
                )

    @contextlib.contextmanager
    def checking_together(self, call: str) -> Iterator[None]:
        """Surrounds the checks of `create`, `alter` and `drop`."""
        self.check_may_write()
        refusal = None
        try:
            yield
        except InvalidInput as error:
            refusal = error
        self.team.lead(call, lambda: self.transport.patiently(call, lambda: None), refusal)

    @_in_turn
    def _step(self, proposal: Proposal, options: StepOptions) -> None:
        with self._writing():
            self._writer.step(proposal, options)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        self._prefetches.wait()
        return self.transport.writing()

    @_in_turn
    def gradient_norm(self, gradients: Gradients) -> float:
        return self._writer.gradient_norm(gradients)

    @property
    def last_sent(self) -> Version | None:
        """Names the last step that was sent, whatever came of it."""
        return self._writer.last_sent

    @_in_turn
    def has_happened(self, sent: Version) -> bool:
        with self._writing():
            self._writer.confirm()
            if self._writer.in_doubt:
                self._writer.settle()
            return self.session.position.is_at(sent)

    @_in_turn
    def export(self, table: str, buckets: range) -> tuple[Int64s, Floats]:
        return reads.export(self.session, table, buckets)

    @_in_turn
    def digest(self) -> str:
        return reads.digest(self.session)[1]

    @_in_turn
    def read(self, reader: Callable[[Session], T]) -> T:
        """For those of zch/client/records.py."""
        return reader(self.session)

    @_in_turn
    def save(self, order: SaveOrder, extra: Callable[[], bytes | None]) -> None:
        """Only trainer 0 calls `extra`."""

        def write(checked: SaveOrder, data: bytes | None) -> None:
            Save(self.session, self.transport, checked).run(data)

        self._saving(order, extra, write)

    @_in_turn
    def save_async(self, order: SaveOrder, extra: Callable[[], bytes | None]) -> "Future[None]":
        """On workers, only trainer 0 writes, and the others' futures are done at once."""
        future: Future[None] = Future()
        future.set_result(None)

        def begin(checked: SaveOrder, data: bytes | None) -> None:
            nonlocal future
            background, fixed = self.transport.for_background(), saving.anchored(checked)
            save = functools.partial(Save, self.session, background, fixed)
            future = self._background = BackgroundSave(checked.path)
            with deadlines.current(self.transport.timeout).paused():
                self._background.start(lambda pinned: save(pinned).run(data))

        self._saving(order, extra, begin)
        return future

    def _saving(
        self,
        order: SaveOrder,
        extra: Callable[[], bytes | None],
        write: Callable[[SaveOrder, bytes | None], None],
    ) -> None:
        transport = self.transport

        def get_ready() -> bytes | None:
            self._settle_background()
            return extra() if self.team.trainer.rank == 0 else None

        def lead() -> None:
            with transport.sharing_errors("save"), deadlines.current(transport.timeout).paused():
                checked = saving.checked(transport, order)
                data = transport.patiently("save", get_ready)
            write(checked, data)

        with transport.writing():
            transport.check_open()
            # The last step's outcome may be unknown to only some of the trainers.
            if any(self.team.exchange("settle", self._writer.in_doubt)):
                self._writer.settle()
            if transport.reaches_all:
                self.team.lead("save", lead)
            else:  # Each of a group's ranks writes, and shares its errors as it does.
                lead()

    def _settle_background(self) -> None:
        if self._background is not None:
            self._background.settle()

    @_in_turn
    def restore(self, path: PathLike, tables: Iterable[Table] | None, allow_drop: bool) -> None:
        try:
            ours, refusal = by_name(() if tables is None else tables), None
        except InvalidInput as error:
            ours, refusal = {}, error
        opened: list[tuple[StoreState, Checkpoint]] = []  # Only on the leader.
        with self._writing(), contextlib.ExitStack() as stack:

            def read() -> tuple[StoreState, Checkpoint]:
                self._settle_background()
                checkpoint = stack.enter_context(open_checkpoint(path))
                return saving.state_to_load(checkpoint, ours.values(), allow_drop), checkpoint

            def read_manifest() -> int:
                deadline = deadlines.current(self.transport.timeout)
                with deadline.paused():
                    opened.append(self.transport.patiently("restore", read))
                state, checkpoint = opened[0]
                checksum = {CHECKPOINT: checkpoint.manifest.checksum}
                check_same_start(self.transport, "restore", state, checksum)
                if self._writer.would_depose():  # Only a sound checkpoint is worth that.
                    with deadline.paused():
                        verify(checkpoint)
                return checkpoint.state.step

            def prepare(shard: ShardHandle, header: Header, version: Version) -> None:
                shard.prepare_load(header, version, *opened[0], allow_drop)

            self.transport.check_open()
            self._writer.replace(self.team.lead(OPEN_CHECKPOINT, read_manifest, refusal), prepare)
            self.restored_rates = {name: table.optimizer.lr for name, table in ours.items()}

    @_in_turn
    def copied(self) -> "Client":
        self.transport.check_open()
        copy = Client(self.transport.copied())
        copy.session.open(self.tables, self.session.schema.seed)
        return copy

    def close(self) -> None:
        # A `with` block that Ctrl-C or an exit ends must not wait for a frozen worker.
        self._prefetches.finish(cancel=isinstance(sys.exception(), KeyboardInterrupt | SystemExit))
        try:
            self._settle_background()
        finally:
            self.transport.close()
