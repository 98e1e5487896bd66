"""The rows of all tables with one dim, dtype and optimizer, on one device.

Tables take pages from the pool as they grow. Neither a tensor nor FBGEMM's op can be resized, so
the pool is a list of segments, of which only the last is ever replaced by a copy: growth
needs room for one more segment, not for a second pool. The pages in use are always the first ones.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch

from zch.core.declarations import is_bfloat16, row_bytes, state_dim
from zch.core.native import Int64s
from zch.engine.tensor import sizes
from zch.engine.tensor.copies import upload
from zch.engine.tensor.rounding import nearest
from zch.engine.tensor.sizes import PAGE_ROWS
from zch.engine.tensor.torch_segment import Rates
from zch.tables import Table

_MAX_SEGMENT_ROWS = 2**25  # FBGEMM counts a call's bags in 26 bits.


class Segment(Protocol):
    weights: torch.Tensor
    state: torch.Tensor

    def read(self, index: torch.Tensor) -> torch.Tensor: ...

    def apply(
        self,
        index: torch.Tensor,
        gradient: torch.Tensor,
        rates: Rates,
        dithers: torch.Tensor | None,
    ) -> None: ...


SegmentType = Callable[[Table, int, torch.device], Segment]


class RowPool:
    """Rows are named by their number in the pool."""

    def __init__(
        self, like: Table, device: torch.device, segment_type: SegmentType, max_memory: int | None
    ) -> None:
        self.dim, self.state_dim = like.dim, state_dim(like)
        self.device, self.is_bfloat16 = device, is_bfloat16(like)
        self._like, self._segment_type = like, segment_type
        most = sizes.segment_bytes(max_memory) // row_bytes(like)
        self._segment_rows = min(max(1, most), _MAX_SEGMENT_ROWS)
        self._segments: list[Segment] = []
        self.taken = self._capacity = 0  # Rows.

    def take_pages(self, count: int) -> Int64s:
        """The first row of each new page."""
        start, end = self.taken, self.taken + count * PAGE_ROWS
        while self._capacity < end:
            self._grow(end)
        self.taken = end
        return np.arange(start, end, PAGE_ROWS)

    def give_back(self, end: int) -> None:
        """The rows from `end` on are no longer in use."""
        self.taken = end
        del self._segments[-(-end // self._segment_rows) :]
        self._capacity = min(self._capacity, len(self._segments) * self._segment_rows)
        if self._capacity > end + end // 8:  # More spare room than growth would leave.
            full, used = divmod(end, self._segment_rows)
            self._replace_last(full, used, used)

    def _grow(self, wanted: int) -> None:
        full, held = divmod(self._capacity, self._segment_rows)
        size = max(wanted - full * self._segment_rows, held + held // 8)
        self._replace_last(full, min(self._segment_rows, size), held)

    def _replace_last(self, full: int, size: int, kept: int) -> None:
        """After the `full` segments comes one of `size` rows, with the first `kept` of the old."""
        segment = self._segment_type(self._like, size, self.device)
        if kept:
            old = self._segments[-1]
            segment.weights[:kept], segment.state[:kept] = old.weights[:kept], old.state[:kept]
        if self.device.type == "cuda":  # Another stream may still be reading when it is freed.
            weakref.finalize(segment, torch.cuda.synchronize, self.device).atexit = False
        self._segments[full:] = [segment]
        self._capacity = full * self._segment_rows + size

    def read(self, rows: Int64s) -> torch.Tensor:
        return self._collect(rows, self.dim, lambda segment, index: segment.read(index))

    def copy_out(self, rows: Int64s, of_state: bool) -> torch.Tensor:
        """Unlike `read`, whose sum of one row may lose the sign of a zero, it keeps every bit."""
        if of_state:
            return self._collect(rows, self.state_dim, lambda segment, index: segment.state[index])
        return self._collect(rows, self.dim, lambda segment, index: segment.weights[index].float())

    def copy_in(self, rows: Int64s, weights: torch.Tensor, state: torch.Tensor | None) -> None:
        for segment, index, part in self._by_segment(rows):
            segment.weights[index] = nearest(weights[part], segment.weights.dtype)
            if self.state_dim:
                segment.state[index] = 0.0 if state is None else state[part]

    def move(self, sources: Int64s, targets: Int64s) -> None:
        self.copy_in(targets, self.copy_out(sources, False), self.copy_out(sources, True))

    def apply(
        self, rows: Int64s, gradients: torch.Tensor, rates: Rates, dithers: torch.Tensor | None
    ) -> None:
        for segment, index, part in self._by_segment(rows):
            segment.apply(index, gradients[part], rates, None if dithers is None else dithers[part])

    def _collect(
        self, rows: Int64s, width: int, fetch: Callable[[Segment, torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        out = torch.empty(rows.size, width, dtype=torch.float32, device=self.device)
        for segment, index, part in self._by_segment(rows):
            if isinstance(part, slice):
                return fetch(segment, index)
            out[part] = fetch(segment, index)
        return out

    def _by_segment(
        self, rows: Int64s
    ) -> Iterator[tuple[Segment, torch.Tensor, torch.Tensor | slice]]:
        """Each segment that has any of the rows, their index in it, and their place in `rows`."""
        if len(self._segments) == 1 and rows.size:
            yield self._segments[0], upload(rows, self.device), slice(None)
            return
        numbers, index = np.divmod(rows, self._segment_rows)
        for number in np.flatnonzero(np.bincount(numbers)):
            part = np.flatnonzero(numbers == number)
            yield (
                self._segments[number],
                upload(index[part], self.device),
                upload(part, self.device),
            )
