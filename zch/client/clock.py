"""The writer's copy of the store's clock, so that a bad one is refused before any shard sees it."""

from typing import Any, NamedTuple

from zch import checks, limits
from zch.client import reads
from zch.client.session import Session
from zch.errors import InvalidInput
from zch.shard.tables import next_clock

# A clock that grows more than this many times over, in one step, is suspect.
_LEAP_FACTOR = 100
_LEAP_TICKS = 100_000


def checked_clock(clock: Any) -> int | None:
    if isinstance(clock, float):
        raise InvalidInput(f"the clock must be an integer; pass int({checks.show(clock)})")
    return None if clock is None else checks.integer("the clock", clock, 0, limits.MAX_CLOCK)


class Clock(NamedTuple):
    now: int = 0
    is_own: bool = False  # Whether a trainer has set it. Until then it follows the step.

    @staticmethod
    def read(session: Session) -> "Clock":
        status = reads.statuses(session, with_tables=False)[0]
        return Clock(status.clock, status.own_clock)

    def after(self, step: int, given: int | None) -> "Clock":
        return Clock(next_clock(*self, step, given), self.is_own or given is not None)

    def check(self, session: Session, given: int | None, allow_leap: bool) -> None:
        if given is None:
            return
        advance = self.after(0, given).now - self.now
        if allow_leap or given <= _LEAP_FACTOR * self.now:
            return
        wiped = [
            table
            for table in session.schema.tables.values()
            if table.ttl and advance > max(table.ttl, min(_LEAP_FACTOR * table.ttl, _LEAP_TICKS))
        ]
        stats = reads.stats(session) if wiped else {}
        for table in wiped:
            if rows := stats[table.name].rows:
                raise InvalidInput(
                    f"clock={given} leaps from {self.now}, and would expire all {rows:,} rows "
                    f"of table {table.name!r} (ttl={table.ttl}). Check its unit: milliseconds "
                    "among seconds? If it is right, pass allow_clock_leap=True"
                )
