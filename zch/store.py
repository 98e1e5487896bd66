"""`Store` and `connect`: the tensor face of a client."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, NoReturn, Self, TypeVar, cast

import numpy as np
import torch

from zch import checks, limits, tensor_pooling, tensors
from zch.checkpoint.extra import encode_extra, tensors_in
from zch.checkpoint.files import PathLike
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.retable import check_columns
from zch.client import reads, records, saving
from zch.client.client import Client
from zch.client.records import Records
from zch.client.saving import SaveOrder
from zch.client.team import Team
from zch.client.writer import StepOptions
from zch.core import native
from zch.core.batch import Bags, Batch, HostBatch, check_lookup_size
from zch.core.declarations import state_dim
from zch.core.gradients import Gradients
from zch.core.ids import as_ids, hash_text
from zch.core.native import Bools
from zch.core.records import StoreState, check_seed
from zch.core.routing import checked_buckets
from zch.core.rows import Missing
from zch.engine.records import TableStats
from zch.engine.tensor.streams import StreamFuture
from zch.errors import InvalidInput, warn
from zch.opening import GROUP_TIMEOUT, Begin, Start, Where, checked_timeout, opened
from zch.shard.interface import TablesChange, TrainerRank
from zch.tables import Table, by_name
from zch.transport.grpc.array_codec import WIRE_DTYPES
from zch.transport.grpc.credentials import Credentials, FilePath
from zch.transport.grpc.transport import GrpcTransport

DEFAULT_TIMEOUT = 60.0
_MOST_IDS_KEPT = 2**21


class Store:
    """Tables of embedding rows, one row per ID. This constructor keeps them in the trainers.

    The same calls give the same bits at every world size, here or through `zch.connect`.
    Lookups may run on many threads; the other calls take turns.

    Args:
        world_size: The number of shards, which divides 768.
        seed: Chooses the initial vectors.
        device: Where rows and optimizer state live: "cpu" or "cuda:N".
        backend: "native", "torch" or "fbgemm". By default a CPU has the first, and a GPU the
            others, chosen per table. "native" gives the same bits on both.
        trainers: Under `torch.distributed`, pass 1 to say that this process trains on its own.
        group: A process group, of which rank r then holds shard r. All its ranks make the store,
            and look up, step, save and read it together.
        timeout, wire_dtype: For a group, as in `zch.connect`.
        max_memory: The most that this process's tables may take of the device, in bytes or as
            "8GiB". A step that needs more is refused, unless rows may spill.
        spill: A directory on a local SSD for the rows that do not fit; or with the native backend
            on a GPU, "host". No bit of any result changes.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        world_size: int = 1,
        seed: int = 0,
        device: str | torch.device = "cpu",
        backend: str | None = None,
        trainers: int | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        timeout: float = GROUP_TIMEOUT,
        wire_dtype: Literal["float32", "bfloat16"] = "float32",
        max_memory: int | str | None = None,
        spill: PathLike | None = None,
    ) -> None:
        where = Where(
            world_size, device, backend, trainers, group, timeout, wire_dtype, max_memory, spill
        )
        self._open(where, lambda _: Start(StoreState(check_seed(seed), by_name(tables))))
        self._declared = frozenset(self.tables)
        self._client.check_may_write()

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        world_size: int | None = None,
        tables: Iterable[Table] | None = None,
        allow_drop: bool = False,
        seed: int | None = None,
        device: str | torch.device = "cpu",
        backend: str | None = None,
        trainers: int | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        timeout: float = GROUP_TIMEOUT,
        wire_dtype: Literal["float32", "bfloat16"] = "float32",
        max_memory: int | str | None = None,
        spill: PathLike | None = None,
    ) -> Self:
        """Opens a checkpoint, at its own world size or any other, or on a group of any size.

        Args:
            tables: Tables to add, or to change as with `alter`. A change that would drop records
                or columns needs `allow_drop`.
            seed: If given, it must be the checkpoint's.
        """
        declared: dict[str, Table] = {}

        def begin(stack: contextlib.ExitStack) -> Start:
            declared.update(by_name(() if tables is None else tables))
            checkpoint = stack.enter_context(open_checkpoint(path))
            state = saving.state_to_load(checkpoint, declared.values(), allow_drop)
            if seed is not None and check_seed(seed) != state.seed:
                raise InvalidInput(f"{path} has seed {state.seed}, not {seed}; leave seed out")
            return Start(state, checkpoint, allow_drop)

        store = cls.__new__(cls)
        store._open(
            Where(
                world_size, device, backend, trainers, group, timeout, wire_dtype, max_memory, spill
            ),
            begin,
        )
        store._declared = frozenset(declared)
        return store

    def _open(self, where: Where, begin: Begin) -> None:
        client = opened(where, begin)
        if where.trainers is None and where.group is None:
            client.check_may_write = _refuse_to_diverge
        self._attach(client)

    def _attach(self, client: Client) -> None:
        self._client = client
        self._declared = frozenset[str]()  # The tables that this program has named.
        # `update` has no handle to its lookup, and is most often of the last one's IDs.
        self._last_batch: HostBatch | None = None

    @property
    def tables(self) -> Mapping[str, Table]:
        return types.MappingProxyType(self._client.tables)

    @property
    def world_size(self) -> int:
        return self._client.world_size

    @property
    def seed(self) -> int:
        return self._client.session.schema.seed

    @property
    def step(self) -> int:
        """The number of steps so far. After `Unavailable`, it tells whether the last happened.

        With several trainers, that is settled only by their next step or `save`.
        """
        return self._client.current_step()

    def lookup(
        self, ids: Mapping[str, Any], *, missing: Literal["initial", "zeros"] = "initial"
    ) -> dict[str, torch.Tensor]:
        """Float32 rows of shape `ids.shape + (dim,)` per table, on the IDs' device.

        It changes nothing. An ID without a row reads its initial vector, or zeros.
        """
        return self._looking_up(ids, missing)()

    def prefetch(
        self, ids: Mapping[str, Any], *, missing: Literal["initial", "zeros"] = "initial"
    ) -> "Future[dict[str, torch.Tensor]]":
        """`lookup` on another thread. The future's `result()` gives the rows, or raises.

        The rows are those of this moment, however long it takes: this store's next write waits
        for it. So rows that are prefetched before a step, and used after it, are one step stale.
        """
        read = self._looking_up(ids, missing)
        future: StreamFuture[dict[str, torch.Tensor]]
        future = StreamFuture(map(tensors.device_of, ids.values()))
        self._client.in_background(lambda: future.run(read, dict.values), future)
        return future

    def _looking_up(self, ids: Any, missing: Any) -> Callable[[], dict[str, torch.Tensor]]:
        """Checks and copies the arguments, and returns the rest of the work."""
        with self._client.checking_lookup():
            mode = Missing.named(missing)
            names = tuple(checks.mapping("a lookup", ids, '{"user": ids}'))
            tables, given = self._client.session.select(names), list(ids.values())
            bags, shapes = tensors.bags_for(tables, given, returns_rows=True)
            batch = tensors.batch_of(tables, bags, self.world_size)
        devices = tensors.devices_of(given)

        def read() -> dict[str, torch.Tensor]:
            with self._client.lookup(batch, mode, placing=True) as found:
                rows, _ = tensor_pooling.pool(found, shapes)
            self._keep_for_update(found.batch)
            if not tensors.are_all_on(torch.device(batch.device), devices):
                rows = list(map(torch.Tensor.to, rows, devices))
            return dict(zip(names, rows, strict=True))

        return read

    def _keep_for_update(self, batch: Batch) -> None:
        """IDs on a GPU could not be compared with the update's without a wait."""
        is_kept = isinstance(batch, HostBatch) and batch.bags.ids.size <= _MOST_IDS_KEPT
        self._last_batch = cast(HostBatch, batch) if is_kept else None

    def contains(self, table: str, ids: Any) -> torch.Tensor:
        """Whether each ID has a row."""
        with self._client.checking_lookup():
            array = tensors.ids_for(self._client.session.table(table).name, ids)
        found = self._client.contains(table, array)
        return torch.from_numpy(found.reshape(array.shape)).to(tensors.device_of(ids))

    def update(
        self,
        gradients: Mapping[str, tuple[Any, Any]],
        *,
        lr: Mapping[str, float] | float | None = None,
        clock: int | None = None,
        allow_clock_leap: bool = False,
        count: Mapping[str, bool] | bool = True,
    ) -> None:
        """Takes one step, with `{table: (ids, grads)}`. The gradients of a repeated ID add up.

        Args:
            lr: This step's learning rate, by table or for all; by default each table's own.
            clock: The time that `ttl` is measured in. It never decreases.
            allow_clock_leap: Accepts a clock that grows a hundredfold and expires a whole table.
            count: False, by table or for all, is for sampled negatives. The step trains the rows
                that exist, and it neither counts, refreshes nor admits an ID.
        """
        with self._client.checking_input():
            summed = self._summed(gradients, count)
        self._client.update(summed, StepOptions(lr, {}, clock, allow_clock_leap))

    def _summed(self, gradients: Any, count: Any) -> Gradients:
        names = tuple(checks.mapping("an update", gradients, '{"user": (ids, grads)}'))
        tables, pairs = self._client.session.select(names), list(gradients.values())
        for name, pair in zip(names, pairs, strict=True):
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise InvalidInput(f"table {name!r}: an update needs a pair of (ids, grads)")
        counted = self._counted(names, count)
        bags, shapes = tensors.bags_for(tables, [ids for ids, _ in pairs], returns_rows=False)
        rows, last = tensors.gradients_for(tables, [g for _, g in pairs], shapes), self._last_batch
        if last is not None and isinstance(bags, Bags) and last.is_of(tables, bags):
            batch: tensors.AnyBatch = last
        else:
            batch = tensors.batch_of(tables, bags, self.world_size)
        sums = tensor_pooling.summed(batch, rows)
        self._client.transport.find_ahead(batch)
        return Gradients(batch, batch.counts_in(counted), sums)

    def _counted(self, names: tuple[str, ...], count: Any) -> Bools | None:
        """Whether each of those tables' IDs count; None if all do."""
        if count is True:
            return None
        by_table = count if isinstance(count, Mapping) else dict.fromkeys(names, count)
        for name, flag in by_table.items():
            checks.one_of(
                f"count of table {self._client.session.table(name).name!r}", flag, (True, False)
            )
        return np.array([by_table.get(name, True) for name in names], np.bool_)

    def assign(
        self,
        table: str,
        ids: Any,
        weights: Any,
        *,
        state: Any = None,
        clock: int | None = None,
        allow_clock_leap: bool = False,
    ) -> None:
        """Sets rows, in one step. Their optimizer state becomes `state`, or else zeros.

        It bypasses `min_count`, and refuses duplicates and more IDs than there is room for.
        """
        with self._client.checking_input():
            declared = self._client.session.table(table)
            array = tensors.ids_for(table, ids)
            weights = tensors.host_rows_for(declared, "weights", weights, array.shape, declared.dim)
            if state is not None:
                width = state_dim(declared)
                if width == 1 and tuple(getattr(state, "shape", ())) == array.shape:
                    state = state[..., None]
                state = tensors.host_rows_for(declared, "state", state, array.shape, width)
        options = StepOptions(clock=clock, allow_clock_leap=allow_clock_leap)
        self._client.assign(declared, array, weights, state, options)

    def remove(self, table: str, ids: Any, *, purge: bool = False) -> None:
        """Forgets IDs, in one step. Unknown ones are passed over.

        Args:
            purge: The workers then rewrite their journals, so that no file there holds the IDs.
        """
        with self._client.checking_input():
            declared = self._client.session.table(table)
            array = tensors.ids_for(table, ids)
            checks.one_of("purge", purge, (False, True))
        self._client.remove(declared, array, purge)

    def create(self, table: Table) -> None:
        """Adds an empty table, in one step."""
        with self._client.checking_together("create"):
            by_name([table])
        self._client.create(table)
        self._declared |= {table.name}

    def alter(self, table: Table, *, allow_drop: bool = False) -> None:
        """Gives the table of that name this declaration, in one step. Its counts stay.

        Another kind of optimizer starts with no state. With another dim the old columns stay, and
        new ones take their initial values. To lose records or columns takes `allow_drop`.
        """
        with self._client.checking_together("alter"):
            checks.one_of("allow_drop", allow_drop, (False, True))
            (name,) = tables = by_name([table])
            check_columns(self._client.session.table(name), table, allow_drop)
        self._client.change_tables(TablesChange(tables, allow_drop=allow_drop))

    def drop(self, table: str) -> None:
        """Removes a table with all its records, in one step."""
        with self._client.checking_together("drop"):
            self._client.session.table(table)
        self._client.change_tables(TablesChange({}, (table,)))
        self._declared -= {table}

    def records(
        self, table: str, ids: Any = None, *, buckets: range | None = None
    ) -> Records[torch.Tensor]:
        """The `ids`, `found`, `weights`, `state`, `count` and `last_step` of some records.

        It has a line for each of `ids`, with zeros for one that has no row. Without `ids`, it has
        the table's rows by ascending ID: all, or those of some buckets.
        """
        with self._client.transport.sharing_errors("records"):
            declared, within = self._client.session.table(table), checked_buckets(buckets)
            if ids is None:
                reader = functools.partial(records.of_buckets, table=declared, buckets=within)
            elif buckets is None:
                array = as_ids(ids, f"the IDs for table {table!r}", limits.MAX_RECORD_IDS).ravel()
                check_lookup_size(array.size * (declared.dim + state_dim(declared)))
                reader = functools.partial(records.of_ids, table=declared, ids=array)
            else:
                raise InvalidInput("records takes IDs or buckets; leave one of them out")
        return Records(*map(torch.from_numpy, self._client.read(reader)))

    def top(self, table: str, n: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The IDs of the `n` rows with the highest counts, and those counts. Ties go by ID."""
        with self._client.transport.sharing_errors("top"):
            self._client.session.table(table)
            most = checks.integer("n", n, 1, limits.MAX_RECORD_IDS)
        ids, counts = self._client.read(lambda session: records.top(session, table, most)).T
        return torch.from_numpy(ids.copy()), torch.from_numpy(counts.copy())

    def export(
        self, table: str, *, buckets: range | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A table's IDs in ascending order, and their weights; all, or those of some buckets."""
        with self._client.transport.sharing_errors("export"):
            self._client.session.table(table)
            buckets = checked_buckets(buckets)
        ids, weights = self._client.export(table, buckets)
        return torch.from_numpy(ids), torch.from_numpy(weights)

    def stats(self) -> dict[str, TableStats]:
        """Per table: rows, max_rows, bytes, pending, evicted, expired, rejected and backend.

        With `spill`, also spilled_bytes, cache_hits, cache_misses and hit_rate.
        """
        return reads.stats(self._client.session)

    def digest(self) -> str:
        """A hash of the step, the tables and all records. The world size plays no part."""
        return self._client.digest()

    def save(
        self, path: PathLike, *, extra: Any = None, delta: bool = False, keep: int | None = None
    ) -> None:
        """Writes a checkpoint, in one atomic commit, on this machine (that of trainer 0).

        On a group, each rank writes its own file, so all must see the directory.

        Args:
            path: A directory, or an s3:// or gs:// URL.
            extra: Tensors and plain values to keep with it, for `zch.load_extra`. DTensors are
                saved whole, so every trainer must pass its parts of the same ones.
            delta: Adds only what has changed since the checkpoint at `path` was saved, and keeps
                its `extra` unless one is given. With nothing to add to, it saves in full.
            keep: Each full save gets a numbered folder under `path`, and the last so many stay.
        """
        self._client.save(SaveOrder(path, delta, keep), self._encoder_of(extra))

    def save_async(
        self, path: PathLike, *, extra: Any = None, delta: bool = False, keep: int | None = None
    ) -> "Future[None]":
        """`save` of this very step, while training goes on. `extra` is copied before it returns.

        A failure is raised by the future, or else by the next save, restore or `close`. Those wait
        for it, as does the end of the program.
        """
        return self._client.save_async(SaveOrder(path, delta, keep), self._encoder_of(extra))

    def _encoder_of(self, extra: Any) -> Callable[[], bytes | None]:
        whole = _gather_dtensors(extra, self._client.team)
        return lambda: None if extra is None else encode_extra(extra, whole)

    def restore(
        self, path: PathLike, *, tables: Iterable[Table] | None = None, allow_drop: bool = False
    ) -> None:
        """Replaces all that the store holds with a checkpoint. See `load` for the options."""
        self._client.restore(path, tables, allow_drop)
        removed = sorted(self._declared - self.tables.keys())
        self._declared = self._declared.union(self._client.restored_rates).difference(removed)
        if removed:
            warn(
                f"the restore removed the declared tables {checks.show(removed)}, which {path} "
                "lacks. To have them start empty, pass them to restore in tables="
            )

    def close(self) -> None:
        """Frees an embedded store's rows, or ends a connection. Workers keep what they hold."""
        self._last_batch = None
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        client = self._client.copied()
        client.check_may_write = self._client.check_may_write
        return store_over(client, type(self), self._declared)

    def __reduce__(self) -> NoReturn:
        raise InvalidInput(
            "a store cannot be pickled, nor can a model that holds one; use "
            'store.save(path, extra={"model": model.state_dict()})'
        )

    def __repr__(self) -> str:
        where, names = self._client.transport.kind, checks.show(list(self._client.tables))
        return f"<zch.Store, {where}, world size {self.world_size}, tables {names}>"


S = TypeVar("S", bound=Store)


def store_over(client: Client, kind: type[S], declared: Iterable[str] = ()) -> S:
    """The tensor face of a client that is open."""
    store = kind.__new__(kind)
    store._attach(client)
    store._declared = frozenset(declared)
    return store


def client_of(store: Store) -> Client:
    """For the modules. It is no attribute, as all of `Store`'s are public for good."""
    if not isinstance(store, Store):
        raise InvalidInput(f"the first argument must be a zch.Store, not {checks.show(store)}")
    return store._client


def connect(
    addresses: str | Iterable[str],
    tables: Iterable[Table] | None = None,
    *,
    seed: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    rank: int | None = None,
    trainers: int | None = None,
    wire_dtype: Literal["float32", "bfloat16"] = "float32",
    token: str | None = None,
    token_file: FilePath | None = None,
    tls_ca: FilePath | bool | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
) -> Store:
    """The store that some workers hold.

    Args:
        addresses: `host:port` of every worker, in any order, as a list or with commas.
        tables: Created where the workers lack them, and checked otherwise. The store also has
            the workers' other tables.
        seed: By default the workers', or 0 for empty ones.
        timeout: The seconds for which a call waits for a worker or for other trainers.
        rank, trainers: This trainer's place among those that take each step together. They
            default to those of `torch.distributed`, and else to a lone trainer.
        wire_dtype: "bfloat16" halves the traffic, by rounding the rows of a lookup and each ID's
            summed gradient. Stored rows, `assign`, `export` and `save` stay exact.
        token, token_file: The workers' bearer token. By default `ZCH_TOKEN`; empty means none.
        tls_ca: Turns TLS on. The PEM file of the CA that signed the workers' certificates, or
            True for the system's roots.
        tls_cert, tls_key: This client's PEM files, for workers that require mutual TLS.
    """
    trainer = _trainer_rank(rank, trainers)
    timeout = checked_timeout(timeout)
    checks.one_of("wire_dtype", wire_dtype, tuple(WIRE_DTYPES))
    credentials = Credentials.load(token, token_file, tls_ca, tls_cert, tls_key)
    return connect_with(addresses, tables, seed, timeout, trainer, credentials, wire_dtype)


def connect_with(
    addresses: str | Iterable[str],
    tables: Iterable[Table] | None,
    seed: int | None,
    timeout: float,
    trainer: TrainerRank,
    credentials: Credentials | None,
    wire_dtype: str = "float32",
) -> Store:
    native.configure()
    native.core.keep_freed_memory()
    declared = by_name(() if tables is None else tables)
    client = Client(GrpcTransport(addresses, timeout, credentials, wire_dtype), trainer)
    try:
        client.session.open(declared, None if seed is None else check_seed(seed))
    except BaseException:
        client.close()
        raise
    return store_over(client, Store, declared)


def _gather_dtensors(extra: Any, team: Team) -> dict[int, torch.Tensor]:
    """Collective, if there are any. Only trainer 0 keeps the whole tensors, by their parts' ids."""
    found = tensors_in(extra)
    parts: list[Any] = list(itertools.compress(found, tensors.sharded_among(found)))
    # Both checks stand in for a wait without end in torch.distributed.
    if split := [part for part in parts if not all(p.is_replicate() for p in part.placements)]:
        if (ranks := max(part.device_mesh.size() for part in split)) > team.trainer.trainers:
            raise InvalidInput(
                f"extra holds a DTensor of {ranks} ranks, but not all of them are trainers of this "
                "store; call full_tensor() on every rank, and pass its result"
            )
        shapes = hash_text(repr([(part.shape, part.dtype) for part in split]))
        if len(set(team.exchange("save with DTensors in extra", shapes))) > 1:
            raise InvalidInput(
                "the trainers' extra hold different DTensors; pass the same state on every rank"
            )
    whole = {}
    for part in parts:
        full = part.detach().full_tensor()
        if team.trainer.rank == 0:
            whole[id(part)] = full.cpu()
    return whole


def _trainer_rank(rank: int | None, trainers: int | None) -> TrainerRank:
    default = distributed_rank()
    count = default.trainers if trainers is None else trainers
    count = checks.integer("trainers", count, 1, limits.MAX_TRAINERS)
    if rank is None and count not in (1, default.trainers):
        raise InvalidInput(f"with trainers={count}, also pass this trainer's rank=")
    if rank is None:
        rank = default.rank if count > 1 else 0
    return TrainerRank(checks.integer(f"with trainers={count}, rank", rank, 0, count - 1), count)


def distributed_rank() -> TrainerRank:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return TrainerRank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return TrainerRank()


def _refuse_to_diverge() -> None:
    if (trainers := distributed_rank().trainers) > 1:
        raise InvalidInput(
            f"each of the {trainers} ranks of torch.distributed would train its own copy of an "
            "embedded store, and they would diverge. Pass group=torch.distributed.group.WORLD to "
            "shard it over the ranks, or trainers=1 if it is meant for this rank alone; or start "
            "workers with `zch serve` and use zch.connect"
        )
