"""Which rows of its pool each slot of each table is, looked up for all tables at once."""

import numpy as np

from zch.core.native import Int32s, Int64s
from zch.engine.tensor.sizes import PAGE_ROWS


class PageTable:
    """Tables go by their ordinals. Each has a stretch of one array, which moves when it is full."""

    def __init__(self) -> None:
        self._pages: Int64s = np.empty(0, np.int64)  # The first row of each.
        self._end = 0
        # Per table: where its stretch starts, the pages and the room that it has, and its pool.
        self._first, self._count, self._room, self.pools = np.zeros((4, 0), np.int64)

    def add_tables(self, pools: list[int]) -> None:
        held = [self._first, self._count, self._room, self.pools]
        columns = np.pad(held, ((0, 0), (0, len(pools))))
        columns[3, self.pools.size :] = pools
        self._first, self._count, self._room, self.pools = columns

    def rows_of(self, tables: Int64s | int, slots: Int32s) -> Int64s:
        rows: Int64s = self._pages[self._first[tables] + slots // PAGE_ROWS] + slots % PAGE_ROWS
        return rows

    def lacking(self, tables: Int64s, slot_ends: Int64s) -> Int64s:
        """How many more pages each table needs, to have the slots below its end."""
        lacking: Int64s = np.maximum(0, -(-slot_ends // PAGE_ROWS) - self._count[tables])
        return lacking

    def append(self, table: int, pages: Int64s) -> None:
        first, count = self._first[table], self._count[table]
        if count + pages.size > self._room[table]:
            room = 2 * (count + pages.size)
            if self._end + room > self._pages.size:
                self._pages = np.pad(self._pages, (0, self._end + room))
            self._pages[self._end : self._end + count] = self._pages[first : first + count]
            first = self._first[table] = self._end
            self._room[table], self._end = room, self._end + room
        self._pages[first + count : first + count + pages.size] = pages
        self._count[table] += pages.size

    def at(self, places: Int64s) -> Int64s:
        """The pages at those places of the one array."""
        return self._pages[places]

    def places_past(self, table: int, slot_end: int) -> Int64s:
        """Those of a table's pages that hold no slot below `slot_end`."""
        places: Int64s = self._first[table] + np.arange(
            -(-slot_end // PAGE_ROWS), self._count[table]
        )
        return places

    def places_in_pool_of(self, table: int) -> Int64s:
        """Those of all pages of all tables that share its pool."""
        sharers = self.pools == self.pools[table]
        first, count = self._first[sharers], self._count[sharers]
        places: Int64s = (first - (count.cumsum() - count)).repeat(count) + np.arange(count.sum())
        return places

    def truncate(self, table: int, count: int, places: Int64s, pages: Int64s) -> None:
        """A table loses its last `count` pages, and `places` get those in place of their own."""
        self._pages[places] = pages
        self._count[table] -= count
