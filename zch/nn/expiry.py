"""Only an update keeps a record alive, so a frozen table with a ttl would empty without a word."""

from collections.abc import Collection, Set

from zch.errors import warn
from zch.tables import Tables


class ExpiryWatch:
    """Warns once per table: at once if it is frozen, or after half its ttl without a gradient.

    The second catches `detach` and `no_grad`.
    """

    def __init__(self) -> None:
        self._now, self._own_clock = 0, False
        self._idle_since: dict[str, int] = {}
        self._warned: set[str] = set()

    def before_step(
        self,
        tables: Tables,
        clock: int | None,
        frozen: Collection[str],
        read: Set[str],
        updated: Collection[str],
    ) -> None:
        """`read` has the tables that modules have read since the last step."""
        if clock is not None and not self._own_clock:
            self._own_clock, self._idle_since = True, {}
        if clock is not None or not self._own_clock:
            self._now = self._now + 1 if clock is None else clock
        for name in self._idle_since.keys() & updated:
            del self._idle_since[name]
        for name in sorted({*frozen, *read}.difference(updated, self._warned)):
            if name not in tables or (ttl := tables[name].ttl) is None:
                continue
            idle = self._now - self._idle_since.setdefault(name, self._now)
            if name in frozen or 2 * idle >= ttl:
                self._warned.add(name)
                state = "is frozen" if name in frozen else f"has had no gradient for {idle} ticks"
                warn(
                    f"table {name!r} {state}, but has ttl={ttl}. Lookups do not refresh a row, so "
                    "all rows that you do not assign again will expire. To keep them, give the "
                    "table ttl=None with store.alter"
                )
