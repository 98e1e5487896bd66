"""`Store`: the public face, in tensors. Embedded and connected stores share all of it."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal, NoReturn, Self, TypeVar

import torch

from zch import checks, tensors
from zch.checkpoint.extra import encode_extra
from zch.checkpoint.files import PathLike
from zch.checkpoint.reader import Checkpoint, open_checkpoint
from zch.checkpoint.reshard import verify
from zch.client import inputs, persistence, reads
from zch.client.fleet import Fleet
from zch.client.prefetching import Prefetches
from zch.client.signals import uninterrupted
from zch.client.team import Team
from zch.client.writer import Proposal, Writer
from zch.core.batch import Batch, Gradients
from zch.core.recent import Recent
from zch.core.records import StoreState, check_seed
from zch.core.routing import ALL_BUCKETS, BUCKETS, check_world_size
from zch.errors import InvalidInput
from zch.shard.interface import (
    Header,
    Kind,
    Missing,
    Selection,
    Shard,
    TableStats,
    TrainerRank,
    Version,
)
from zch.shard.local import LocalShard
from zch.tables import Table, by_name

T = TypeVar("T")

DEFAULT_TIMEOUT = 60.0


class Store:
    """Tables of embedding rows, one row per ID. This constructor keeps them in this process.

    The same calls give the same bits at every world size, here or through `zch.connect`.
    Lookups may run on many threads; the other calls take turns.

    Args:
        world_size: The number of shards, which divides 768.
        seed: Chooses the initial vectors.
        device: Where rows and optimizer state live: "cpu" or "cuda:N".
        backend: "native", "torch" or "fbgemm"; by default it is chosen per table.
        trainers: Under `torch.distributed`, pass 1 to say that this process trains on its own.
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
    ) -> None:
        state = StoreState(check_seed(seed), by_name(tables))
        self._embed(_local_shards(world_size, device, backend), state, trainers)
        self._check_may_write()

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
    ) -> Self:
        """Opens a checkpoint in this process, at its own world size or any other.

        Args:
            tables: Tables to add, or to change in capacity, eviction, ttl, min_count or learning
                rate. A change that would drop records needs `allow_drop`.
            seed: If given, it must be the checkpoint's.
        """
        with open_checkpoint(path) as checkpoint:
            manifest = checkpoint.manifest
            state = persistence.state_to_load(checkpoint, tables)
            if seed is not None and check_seed(seed) != state.seed:
                raise InvalidInput(f"{path} has seed {state.seed}, not {seed}; leave seed out")
            size = manifest.world_size if world_size is None else world_size
            shards, origin = _local_shards(size, device, backend), manifest.checksum
            for shard in shards:
                shard.start_from(origin, state, checkpoint.chunks(shard.buckets), allow_drop)
        store = cls.__new__(cls)
        store._embed(shards, state, trainers)
        return store

    def _embed(self, shards: list[LocalShard], state: StoreState, trainers: int | None) -> None:
        if trainers not in (None, 1):
            raise InvalidInput(
                f"an embedded store has one trainer, not {trainers}; use zch.connect"
            )
        fleet = Fleet(shards, DEFAULT_TIMEOUT)
        fleet.open(state.tables, state.seed)
        placement = shards[0].placement
        self._placement = (
            placement.device,
            None if placement.backend == "auto" else placement.backend,
        )
        self._attach(fleet, TrainerRank(), may_diverge=trainers is None)

    def _attach(self, fleet: Fleet, seat: TrainerRank, may_diverge: bool = False) -> None:
        self._fleet = fleet
        self._team = Team(fleet, seat)
        self._writer = Writer(fleet, self._team)
        self._may_diverge = may_diverge
        self._turn = threading.RLock()
        self._looked_up: Recent[Batch] = Recent()
        self._prefetches = Prefetches()
        self._restored_rates: dict[str, float] = {}

    @property
    def tables(self) -> Mapping[str, Table]:
        return types.MappingProxyType(self._fleet.tables)

    @property
    def world_size(self) -> int:
        return len(self._fleet.shards)

    @property
    def seed(self) -> int:
        return self._fleet.seed

    @property
    def step(self) -> int:
        """The number of steps so far. After `Unavailable`, it tells whether the last happened.

        With several trainers, that is settled only by their next step or `save`.
        """
        with self._turn:
            self._writer.settle()
            if not self._fleet.epoch and self._fleet.remote:
                return reads.settled_step(self._fleet)
            return self._fleet.version.step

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
        return self._in_background(read, filter(None, map(_gpu_of, ids.values())))

    def _in_background(self, read: Callable[[], T], devices: Iterable[torch.device]) -> "Future[T]":
        with self._turn:
            return self._prefetches.start(tensors.on_these_streams(read, devices))

    def _looking_up(self, ids: Any, missing: Any) -> Callable[[], dict[str, torch.Tensor]]:
        """Checks and copies the arguments, and returns the rest of the work."""
        mode = Missing[checks.one_of("missing", missing, ("initial", "zeros")).upper()]
        arrays = {
            name: inputs.ids_for(self._fleet.table(name), values)
            for name, values in inputs.mapping("a lookup", ids, '{"user": ids}').items()
        }
        flat = {name: array.reshape(-1) for name, array in arrays.items()}
        devices = {name: _gpu_of(ids[name]) for name in arrays}
        read = reads.begin_lookup(self._fleet, flat, mode, devices, self._looked_up)
        shapes = {name: array.shape for name, array in arrays.items()}
        return lambda: {
            name: tensors.as_tensor(rows.reshape(*shapes[name], rows.shape[1]))
            for name, rows in read().items()
        }

    def contains(self, table: str, ids: Any) -> torch.Tensor:
        """Whether each ID has a row."""
        array = inputs.ids_for(self._fleet.table(table), ids)
        found = reads.contains(self._fleet, table, array.reshape(-1))
        return torch.from_numpy(found.reshape(array.shape)).to(_gpu_of(ids) or "cpu")

    def update(
        self,
        gradients: Mapping[str, tuple[Any, Any]],
        *,
        lr: Mapping[str, float] | float | None = None,
        clock: int | None = None,
        allow_clock_leap: bool = False,
    ) -> None:
        """Takes one step, with `{table: (ids, grads)}`. The gradients of a repeated ID add up.

        Args:
            lr: This step's learning rate, by table or for all; by default each table's own.
            clock: The time that `ttl` is measured in. It never decreases.
            allow_clock_leap: Accepts a clock that grows a hundredfold and expires a whole table.
        """
        self._update(lambda: self._summed(gradients), lr, {}, clock, allow_clock_leap)

    def _summed(self, gradients: Any) -> dict[str, Gradients]:
        return inputs.summed_gradients(self._fleet, gradients, self._looked_up)

    def _update(
        self,
        gradients: Callable[[], Mapping[str, Gradients]],
        lr: Any,
        momentum: Mapping[str, Any],
        clock: int | None,
        allow_clock_leap: bool,
    ) -> None:
        def propose() -> Proposal:
            summed = gradients()
            if not self._team.alone and isinstance(lr, Mapping):
                # So that the workers compare a learning rate that this trainer does not use.
                unused = {name: ((), ()) for name in lr if name not in summed}
                summed = {**summed, **self._summed(unused)}
            changes = inputs.update_changes(self._fleet, summed, lr, momentum)
            return inputs.proposal(changes, clock, allow_clock_leap)

        self._take_step(Kind.UPDATE, propose)

    def _gradient_norm(self, gradients: Mapping[str, Gradients]) -> float:
        with self._turn:
            return self._writer.gradient_norm(
                lambda: Proposal(inputs.update_changes(self._fleet, gradients, 0, {}))
            )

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

        def propose() -> Proposal:
            change = inputs.assign_change(self._fleet.table(table), ids, weights, state)
            return inputs.proposal({table: change}, clock, allow_clock_leap)

        self._take_step(Kind.ASSIGN, propose)

    def remove(self, table: str, ids: Any) -> None:
        """Forgets IDs, in one step. Unknown ones are passed over."""

        def propose() -> Proposal:
            change = inputs.remove_change(self._fleet.table(table), ids)
            return Proposal({table: change})

        self._take_step(Kind.REMOVE, propose)

    def _take_step(self, kind: Kind, propose: Callable[[], Proposal]) -> None:
        self._check_may_write()
        with self._writing():
            self._writer.step(kind, propose)

    @contextlib.contextmanager
    def _writing(self, changes_rows: bool = True) -> Iterator[None]:
        with self._turn:
            if changes_rows:
                self._prefetches.wait()
            with contextlib.nullcontext() if self._fleet.remote else uninterrupted():
                yield

    def _check_may_write(self) -> None:
        if self._may_diverge and (trainers := distributed_seat().trainers) > 1:
            raise InvalidInput(
                f"each of the {trainers} ranks of torch.distributed would train its own copy of an "
                "embedded store, and they would diverge. Start workers with `zch serve` and use "
                "zch.connect; or pass trainers=1 if this store is meant for this rank alone"
            )

    def export(
        self, table: str, *, buckets: range | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A table's IDs in ascending order, and their weights; all, or those of some buckets."""
        self._fleet.table(table)
        buckets = ALL_BUCKETS if buckets is None else buckets
        if not (
            isinstance(buckets, range)
            and buckets.step == 1
            and 0 <= buckets.start <= buckets.stop <= BUCKETS
        ):
            raise InvalidInput(
                f"buckets must be a range(start, stop) within {BUCKETS}, not {checks.show(buckets)}"
            )
        with self._turn:
            ids, weights = reads.export(self._fleet, table, buckets)
        return torch.from_numpy(ids), torch.from_numpy(weights)

    def stats(self) -> dict[str, TableStats]:
        """Per table: rows, max_rows, bytes, pending, evicted, expired, rejected and backend."""
        return reads.stats(self._fleet)

    def digest(self) -> str:
        """A hash of the step, the tables and all records. The world size plays no part."""
        with self._turn:
            return reads.digest(self._fleet)[1]

    def save(self, path: PathLike, *, extra: Any = None, delta: bool = False) -> None:
        """Writes a checkpoint, in one atomic commit, on this machine (that of trainer 0).

        Args:
            extra: Tensors and plain values to keep with it, for `zch.load_extra`.
            delta: Adds only what has changed since the checkpoint at `path` was saved, and keeps
                its `extra` unless one is given. With nothing to add to, it saves in full.
        """

        def write() -> None:
            encoded = None if extra is None else encode_extra(extra)
            persistence.save(
                self._fleet, path, encoded, checks.one_of("delta", delta, (False, True))
            )

        with self._writing(changes_rows=False):
            self._fleet.check_open()
            self._writer.settle_together()
            self._team.lead("save", write)

    def restore(
        self, path: PathLike, *, tables: Iterable[Table] | None = None, allow_drop: bool = False
    ) -> None:
        """Replaces all that the store holds with a checkpoint. See `load` for the options."""
        try:
            ours, refusal = by_name(() if tables is None else tables), None
        except InvalidInput as error:
            ours, refusal = {}, error
        opened: list[tuple[Checkpoint, StoreState]] = []
        with self._writing(), contextlib.ExitStack() as stack:

            def read_manifest() -> int:
                checkpoint = stack.enter_context(open_checkpoint(path))
                opened.append((checkpoint, persistence.state_to_load(checkpoint, ours.values())))
                if self._writer.would_depose():  # Only a sound checkpoint is worth that.
                    verify(checkpoint)
                return checkpoint.state.step

            def prepare(shard: Shard, header: Header, version: Version) -> None:
                persistence.prepare_restore(shard, header, version, *opened[0], allow_drop)

            self._fleet.check_open()
            self._writer.replace(self._team.lead("open", read_manifest, refusal), prepare)
            self._restored_rates = {name: table.optimizer.lr for name, table in ours.items()}

    def close(self) -> None:
        """Frees an embedded store's rows, or ends a connection. Workers keep what they hold."""
        self._prefetches.wait()
        self._fleet.close()
        self._looked_up = Recent()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if self._fleet.remote:
            raise InvalidInput(
                "a connected store cannot be copied, as the copy's rows would go on changing; "
                "save it and use Store.load, or share the model rather than copy it"
            )
        shards = _local_shards(self.world_size, *self._placement)
        dump = reads.streams(self._fleet, lambda shard, header: shard.dump(header, Selection()))
        with self._turn, dump as opened:
            state = reads.state_of(self._fleet, opened)
            for shard, stream in zip(shards, opened, strict=True):
                shard.start_from("", state, stream.items)
        copy = type(self).__new__(type(self))
        copy._embed(shards, state, None if self._may_diverge else 1)
        return copy

    def __reduce__(self) -> NoReturn:
        raise InvalidInput(
            "a store cannot be pickled, nor can a model that holds one; use "
            'store.save(path, extra={"model": model.state_dict()})'
        )

    def __repr__(self) -> str:
        where = "connected" if self._fleet.remote else "embedded"
        names = checks.show(list(self._fleet.tables))
        return f"<zch.Store, {where}, world size {self.world_size}, tables {names}>"


def distributed_seat() -> TrainerRank:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return TrainerRank(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return TrainerRank()


def _local_shards(world_size: int, device: object, backend: str | None) -> list[LocalShard]:
    size = check_world_size(world_size)
    return [LocalShard(rank, size, str(device), backend, embedded=True) for rank in range(size)]


def _gpu_of(ids: Any) -> torch.device | None:
    return ids.device if isinstance(ids, torch.Tensor) and not tensors.is_host(ids.device) else None
