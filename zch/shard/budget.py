"""How much memory a shard's tables take on its device, against its limit."""

from collections.abc import Iterable

from zch.errors import OutOfMemory
from zch.shard.table import Footprint, ShardTable


class Budget:
    def __init__(self, limit: int | None, device: str) -> None:
        self.limit, self.used = limit, 0
        self._counts_index = device == "cpu"
        self._by_table: dict[str, int] = {}

    @property
    def spare(self) -> int | None:
        return None if self.limit is None else self.limit - self.used

    def check(self, what: str, growth: Iterable[Footprint], held_elsewhere: int = 0) -> None:
        """What takes no more memory always passes, so a full shard still trains and removes."""
        if self.limit is None:
            return
        more, used = sum(map(self._bytes, growth)), self.used + held_elsewhere
        if more > 0 and used + more > self.limit:
            both = " A restore holds the old rows too, until it commits." * (held_elsewhere > 0)
            raise OutOfMemory(
                f"{what} needs {more:,} more bytes, but {used:,} of the {self.limit:,} that "
                f"--max-memory allows are in use.{both} Raise it, give the tables a capacity, or "
                "reshard to a larger world size"
            )

    def recount(self, table: ShardTable) -> None:
        now = self._bytes(table.footprint())
        self.used += now - self._by_table.get(table.table.name, 0)
        self._by_table[table.table.name] = now

    def _bytes(self, footprint: Footprint) -> int:
        return footprint.of_rows + footprint.of_index * self._counts_index
