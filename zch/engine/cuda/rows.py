"""Rows on a GPU, and how they cross the bus in pieces while others are on the wire."""

import collections
from collections.abc import Iterator

import torch

from zch.core.batch import Share
from zch.core.native import Floats, core
from zch.core.rows import RowCollector, RowReader, reader_of
from zch.engine.cuda.gpu import Gpu
from zch.engine.tensor.copies import DeviceRows, Download, upload_into

COPY_BYTES, _COPIES_AHEAD = 2**22, 4


class GpuRows(DeviceRows):
    """Our kernels wrote them, perhaps on another stream."""

    def __init__(self, gpu: Gpu, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.gpu = gpu

    def flat(self) -> Floats:
        with self.gpu.turn():
            self.gpu.keep([self.tensor])
        return super().flat()


@reader_of.register
def _reader_of(rows: GpuRows, share: Share, as_bfloat16: bool) -> RowReader:
    return _Reader(rows, share, as_bfloat16)


class _Reader:
    """A few pinned copies run ahead of it, so it pins little memory however many rows there are."""

    def __init__(self, rows: GpuRows, share: Share, as_bfloat16: bool) -> None:
        self._gpu, self._share, self._width = rows.gpu, share, 2 if as_bfloat16 else 4
        self._floats_done = 0
        self._coming: collections.deque[Download] = collections.deque()
        self._arrived = memoryview(b"")
        with self._gpu.turn():
            values = _rounded(rows) if as_bfloat16 else rows.tensor
            self._uncopied = values.view(torch.uint8)[: self._width * share.floats]
        self._copy_ahead()

    def fitting(self, most_floats: int) -> int:
        return self._share.whole_rows(self._floats_done, most_floats)

    def read_into(self, out: memoryview) -> None:
        for part in self._take(len(out)):
            out[: len(part)], out = part, out[len(part) :]

    def read_between(self, before: bytes, size: int, after: bytes) -> bytes:
        return b"".join([before, *self._take(size), after])

    def _take(self, size: int) -> Iterator[memoryview]:
        self._floats_done += size // self._width
        while size:
            if not self._arrived:
                self._arrived = self._coming.popleft().arrays()[0].data
                self._copy_ahead()
            part, self._arrived = self._arrived[:size], self._arrived[size:]
            size -= len(part)
            yield part

    def _copy_ahead(self) -> None:
        while len(self._uncopied) and len(self._coming) < _COPIES_AHEAD:
            with self._gpu.turn():
                self._coming.append(Download(self._uncopied[:COPY_BYTES]))
                self._uncopied = self._uncopied[COPY_BYTES:]


def _rounded(rows: GpuRows) -> torch.Tensor:
    """As bfloat16, four to a word."""
    gpu, count = rows.gpu, len(rows.tensor)
    words = gpu.empty(-(-count // 4), torch.int64)
    gpu.run("round_to_bfloat16", len(words), rows.tensor, count, words)
    return words


def collector_for(gpu: Gpu, floats: int, from_bfloat16: bool) -> RowCollector:
    """On a GPU that is full, it is left to the step's prepare to refuse."""
    try:
        return _Collector(gpu, floats, from_bfloat16)
    except MemoryError:
        return core.RowCollector(floats, from_bfloat16)


class _Collector(DeviceRows):
    """Each piece goes on to the GPU as it arrives. The host's copy is checked and journalled."""

    def __init__(self, gpu: Gpu, floats: int, from_bfloat16: bool) -> None:
        with gpu.turn():
            super().__init__(gpu.empty(floats, torch.float32))
        self._gpu, self._on_host = gpu, core.RowCollector(floats, from_bfloat16)

    @property
    def are_finite(self) -> bool:
        return self._on_host.are_finite

    def add(self, piece: bytes | memoryview) -> None:
        done = self.flat().size
        self._on_host.add(piece)
        rows = self.flat()[done:]
        with self._gpu.turn():
            upload_into(self.tensor[done : done + rows.size], rows)

    def flat(self) -> Floats:
        return self._on_host.flat()
