"""What a client knows of a store, and how it comes to know it: its shards, its seed, its tables."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

from zch.client.agreement import agreed_state, check_one_run, check_ranks, prepared_everywhere
from zch.core.declarations import differences, with_stored_quota
from zch.core.records import StoreState
from zch.core.schema import Schema, TableSet
from zch.errors import InvalidInput, Moved, OutOfStep, Unauthorized
from zch.shard.interface import REPLICA, Header, ShardInfo, Status, identity_of
from zch.shard.tables import declared
from zch.tables import Table, Tables, find_table
from zch.transport.transport import Transport


class Session:
    def __init__(self, transport: Transport, needs_batches: bool = False) -> None:
        """Lookups and steps need workers that take batches. A resize or a survey does not."""
        self._needs_batches = needs_batches
        self.transport, self.position = transport, transport.position
        self.schema = Schema({}, 0)  # With this client's own learning rates.
        self._tables_epoch = 0  # A restore, which may replace the tables, raises the epoch.

    def open(self, tables: Tables, seed: int | None, follow: bool = True) -> None:
        """Two calls per shard, however many tables there are. All is checked before the second.

        A third commits what all have prepared, if anything. Without `follow`, it takes these very
        workers as they are, and commits nothing.
        """

        def attempt() -> None:
            infos = self._described()
            try:
                self._open(infos, tables, seed)
            except InvalidInput:
                if seed is not None or any(info.state and info.state.tables for info in infos):
                    raise
                # Another client may have opened the empty workers first, with a seed to adopt.
                self._open(self._described(), tables, seed)
            if follow:
                # Journals on a full disk may lack the commit of a step that was acknowledged.
                self.commit_decided(infos)

        return self.transport.following(attempt) if follow else attempt()

    def _open(self, infos: list[ShardInfo], tables: Tables, seed: int | None) -> None:
        identity = self.position.identity = identity_of(info.incarnation for info in infos)
        held = agreed_state(self.transport.shards, infos, identity) or StoreState(seed or 0, {})
        ours = {name: with_stored_quota(t, held.tables.get(name, t)) for name, t in tables.items()}
        state = declared(held, held.seed if seed is None else seed, ours)
        if self.position.on_replicas:  # They create nothing, and one may be at the save before.
            known = {name: find_table(held.tables, name) for name in state.tables}
            return self.adopt(infos, known | ours)
        # A restore after `describe` must not get the old tables back, so send only what is lacking.
        lacking = {
            name: table
            for name, table in state.tables.items()
            if any(info.state is None or name not in info.state.tables for info in infos)
        }
        infos = self.transport.first_then_rest(lambda s: s.open(identity, state.seed, lacking))
        self.adopt(infos, {**state.tables, **ours})

    def commit_decided(self, found: Sequence[ShardInfo | Status]) -> None:
        """A step stands once it is prepared everywhere, even if its writer then died."""
        if (version := prepared_everywhere(found)) is not None:
            # A read-only client leaves it to the next writer.
            with contextlib.suppress(Unauthorized):
                self.transport.commit(Header(self.position.identity, 0, version))
                self.position.advance(version)

    def ranked(self) -> list[ShardInfo]:
        """What these very shards say of themselves. It also puts them in rank order."""
        transport = self.transport
        described = zip(transport.each(lambda s: s.describe()), transport.shards, strict=True)
        pairs = sorted(described, key=lambda pair: pair[0].rank)
        if transport.reaches_all:
            check_ranks(pairs)
        transport.shards = [shard for _, shard in pairs]
        self.position.on_replicas = pairs[0][0].incarnation == REPLICA
        return [info for info, _ in pairs]

    def describe(self) -> list[ShardInfo]:
        return self.transport.following(self._described)

    def _described(self) -> list[ShardInfo]:
        infos = self.ranked()
        if infos[0].moved is not None:
            raise Moved(infos[0].moved.message)
        for shard, info in zip(self.transport.shards, infos, strict=True):
            if self._needs_batches and not info.takes_batches:
                raise InvalidInput(
                    f"{shard.name} runs an older release of zch than this client; upgrade the "
                    "workers first. Their checkpoints, journals and older clients go on working"
                )
        if not self.position.on_replicas:
            check_one_run(self.transport.shards, infos)
        return infos

    def adopt(self, infos: Sequence[ShardInfo], rates_of: Tables | None = None) -> None:
        """Takes on the newest shard's tables, by default with our own learning rates."""
        newest = max(infos, key=lambda info: info.version)
        if newest.identity != self.position.identity or newest.state is None:
            raise OutOfStep("the workers were restarted; connect again")
        ours = self.schema.tables if rates_of is None else rates_of
        tables = with_rates(newest.state.tables, ours)
        if not self.schema.is_of(tables, newest.state.seed):
            self.schema = Schema(tables, newest.state.seed)
        self._tables_epoch = newest.version.epoch
        self.position.claim = newest.claim
        self.position.advance(newest.version)

    def refresh(self, rates_of: Tables | None = None) -> None:
        self.transport.following(lambda: self.adopt(self._described(), rates_of))

    def keep_current(self) -> None:
        """After a read, which may have met a restore."""
        if self.position.version.epoch != self._tables_epoch:
            self.refresh()

    def table(self, name: object) -> Table:
        self.transport.check_open()
        if isinstance(name, str) and name not in self.schema.tables:
            self.refresh()  # Another client may have created it.
        return find_table(self.schema.tables, name)

    def select(self, names: Iterable[str]) -> TableSet:
        """For a table's name per feature."""
        self.transport.check_open()
        names = tuple(names)
        try:
            return self.schema.select(names)
        except InvalidInput:
            self.refresh()  # Another client may have created one.
        return self.schema.select(names)


def with_rates(tables: Tables, ours: Mapping[str, Table]) -> Tables:
    """`tables`, but ours where one differs in nothing but its learning rate."""
    return {
        name: ours[name] if name in ours and not differences(ours[name], table) else table
        for name, table in tables.items()
    }
