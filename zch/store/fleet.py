"""The shards of one store, what this client knows of them, and calls to all at once."""

import concurrent.futures
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from zch.checks import show
from zch.errors import InvalidInput, OutOfStep, Unavailable
from zch.records import StoreState
from zch.rpc.addresses import parse_addresses
from zch.rpc.credentials import Credentials
from zch.rpc.remote import RemoteShard
from zch.rpc.retry import attempts
from zch.shard.contents import declared
from zch.shard.interface import Header, Shard, ShardInfo, Version
from zch.tables import Table, Tables, differences, find_table, with_stored_quota


class Versioned(Protocol):
    @property
    def version(self) -> Version: ...


T = TypeVar("T")
V = TypeVar("V", bound=Versioned)


class Fleet:
    def __init__(self, shards: Sequence[Shard], timeout: float) -> None:
        self.shards = list(shards)
        self.timeout = timeout
        self.remote = isinstance(shards[0], RemoteShard)
        self.identity = ""
        self.epoch = 0  # Above 0 while this client is the writer.
        self._version = Version(0, 0, 0)
        self._advancing = threading.Lock()
        self.seed = 0
        self.tables: Tables = {}
        self._tables_epoch = 0  # A restore, which may replace the tables, raises the epoch.
        self._closed = False
        self._process = os.getpid()
        # A thread per worker, as calls that wait for other trainers must all be under way at once.
        self._pool = concurrent.futures.ThreadPoolExecutor(4 * len(shards), "zch-call")

    @classmethod
    def dial(
        cls, addresses: str | Iterable[str], timeout: float, credentials: Credentials | None = None
    ) -> "Fleet":
        listed, credentials = parse_addresses(addresses), credentials or Credentials.load()
        return cls([RemoteShard(address, timeout, credentials) for address in listed], timeout)

    @property
    def version(self) -> Version:
        """The latest that this client knows to be committed."""
        return self._version

    def advance(self, version: Version) -> None:
        """Under a lock, or a lookup could undo a step that another thread takes meanwhile."""
        if version != self._version:
            with self._advancing:
                self._version = max(self._version, version)

    def open(self, tables: Tables, seed: int | None) -> None:
        """Two calls per shard, however many tables there are. All is checked before the second."""
        infos = self.describe()
        try:
            self._open(infos, tables, seed)
        except InvalidInput:
            if seed is not None or any(info.state and info.state.tables for info in infos):
                raise
            # Another client may have opened the empty workers first, with a seed to adopt.
            self._open(self.describe(), tables, seed)

    def _open(self, infos: list[ShardInfo], tables: Tables, seed: int | None) -> None:
        self.identity = hashlib.sha256(",".join(i.incarnation for i in infos).encode()).hexdigest()
        held = self._agreed_state(infos) or StoreState(seed or 0, {})
        ours = {name: with_stored_quota(t, held.tables.get(name, t)) for name, t in tables.items()}
        state = declared(held, held.seed if seed is None else seed, ours)
        # A restore after `describe` must not get the old tables back, so send only what is lacking.
        lacking = {
            name: table
            for name, table in state.tables.items()
            if any(info.state is None or name not in info.state.tables for info in infos)
        }
        infos = self.first_then_rest(lambda shard: shard.open(self.identity, state.seed, lacking))
        self.tables = {**state.tables, **ours}
        self.adopt(infos)

    def describe(self) -> list[ShardInfo]:
        """Also puts the shards in rank order."""
        described = zip(self.each(lambda shard: shard.describe()), self.shards, strict=True)
        pairs = sorted(described, key=lambda pair: pair[0].rank)
        _check_ranks(pairs)
        self.shards = [shard for _, shard in pairs]
        return [info for info, _ in pairs]

    def _agreed_state(self, infos: list[ShardInfo]) -> StoreState | None:
        state: StoreState | None = None
        newest_epoch = max(info.version.epoch for info in infos)
        for shard, info in zip(self.shards, infos, strict=True):
            if info.identity not in ("", self.identity) and not info.provisional:
                others = [
                    other.name
                    for other, theirs in zip(self.shards, infos, strict=True)
                    if theirs.identity != info.identity
                ]
                raise OutOfStep(
                    f"{', '.join(others[:8]) or 'a worker'} restarted, or belongs to another store "
                    f"than {shard.name}. Check the addresses, or start all workers again from one "
                    "checkpoint"
                )
            if info.origin != infos[0].origin:
                raise OutOfStep(
                    f"{shard.name} and {self.shards[0].name} did not start from the same "
                    "checkpoint; start all workers with the same --checkpoint"
                )
            # Shards with no tables, or that a restore has not reached yet, have no say.
            if info.state and info.state.tables and info.version.epoch == newest_epoch:
                state = declared(state or info.state, info.state.seed, info.state.tables)
        return state

    def adopt(self, infos: Sequence[ShardInfo], keep_rates: bool = True) -> None:
        """Takes on the newest shard's tables, by default with our own learning rates."""
        newest = max(infos, key=lambda info: info.version)
        if newest.identity != self.identity or newest.state is None:
            raise OutOfStep("the workers were restarted; connect again")
        self.seed = newest.state.seed
        self.tables = with_rates(newest.state.tables, self.tables if keep_rates else {})
        self._tables_epoch = newest.version.epoch
        self.advance(newest.version)

    def refresh(self, keep_rates: bool = True) -> None:
        self.adopt(self.each(lambda shard: shard.describe()), keep_rates)

    def table(self, name: object) -> Table:
        self.check_open()
        if self.remote and isinstance(name, str) and name not in self.tables:
            self.refresh()  # Another client may have created it.
        return find_table(self.tables, name)

    def header(self) -> Header:
        return Header(self.identity, self.epoch, self.version)

    def each(
        self,
        call: Callable[[Any], T],
        items: Sequence[Any] | None = None,
    ) -> list[T]:
        """`call` on every shard, or on `items`. It waits for all calls, even if one fails.

        Of several errors it raises an `Unavailable`, since then the outcome is unknown.
        """
        self.check_open()
        items = self.shards if items is None else items
        threaded = self.remote and os.getpid() == self._process
        if len(items) < 2 or not threaded:
            return [call(item) for item in items]
        futures = [self._pool.submit(call, item) for item in items]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise next((error for error in errors if isinstance(error, Unavailable)), errors[0])
        return [future.result() for future in futures]

    def first_then_rest(self, call: Callable[[Shard], T]) -> list[T]:
        """Rank 0 settles a race between clients before any other shard hears of it."""
        return self.each(call, self.shards[:1]) + self.each(call, self.shards[1:])

    def read(
        self,
        call: Callable[[Shard, Header], V],
        shards: Sequence[Shard] | None = None,
        discard: Callable[[V], object] = lambda reply: None,
    ) -> list[V]:
        """The shards' replies at one version. Those that are behind are asked again."""
        shards = self.shards if shards is None else shards
        replies: dict[Shard, V] = {}

        def ask(shard: Shard) -> None:
            # A loop: a closure that calls itself is a cycle, which would keep the rows alive.
            while shard not in replies:
                header = self.header()
                try:
                    replies[shard] = call(shard, header)
                except OutOfStep:
                    # Else the new writer is this very client, on another thread.
                    if header.epoch in (0, self.epoch):
                        raise

        try:
            for _ in attempts(self.timeout):
                self.each(ask, [shard for shard in shards if shard not in replies])
                versions = {reply.version for reply in replies.values()}
                self.advance(max(versions, default=self.version))
                if len(versions) < 2:
                    if self.version.epoch != self._tables_epoch:
                        self.refresh()
                    return [replies[shard] for shard in shards]
                for shard in [s for s, reply in replies.items() if reply.version != max(versions)]:
                    discard(replies.pop(shard))
            raise Unavailable(
                f"the workers were not at one step within {self.timeout:g} s; raise the timeout"
            )
        except BaseException:
            for reply in list(replies.values()):
                discard(reply)
            raise

    def check_open(self) -> None:
        if self._closed:
            raise InvalidInput("the store is closed; make a new one, or connect again")

    def close(self) -> None:
        self._closed = True
        for shard in self.shards:
            shard.close()
        if os.getpid() == self._process:
            self._pool.shutdown(wait=False)


def with_rates(tables: Tables, ours: Mapping[str, Table]) -> Tables:
    """`tables`, but ours where one differs in nothing but its learning rate."""
    return {
        name: ours[name] if name in ours and not differences(ours[name], table) else table
        for name, table in tables.items()
    }


def _check_ranks(pairs: Sequence[tuple[ShardInfo, Shard]]) -> None:
    first_info, first = pairs[0]
    holders: dict[int, Shard] = {}
    for info, shard in pairs:
        if info.world_size != first_info.world_size:
            raise InvalidInput(
                f"{first.name} has world size {first_info.world_size}, but {shard.name} has "
                f"{info.world_size}; list the workers of one store"
            )
        if holders.setdefault(info.rank, shard) is not shard:
            raise InvalidInput(
                f"rank {info.rank} is duplicated, by {holders[info.rank].name} and {shard.name}; "
                "list one worker per rank"
            )
    if missing := [rank for rank in range(first_info.world_size) if rank not in holders]:
        raise InvalidInput(
            f"the world size is {first_info.world_size}, but the workers of ranks "
            f"{show(missing)} are missing; list every worker's address"
        )
