"""The way that rows take between ranks: one all-to-all, with a parcel for each rank.

A parcel is a *note* of bytes, and then a share's rows. All parcels of one side lie in one `Bundle`.
"""

import abc
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from zch.core.batch import HostBatch, Share
from zch.core.floats import from_bfloat16
from zch.core.native import Int64s, empty_rows
from zch.core.pooling import Sums, sum_parts
from zch.core.rows import HostRows, Rows, reader_of
from zch.transport.collective.channel import Channel

_ALIGNMENT = 64


class Size(NamedTuple):
    note: int  # In bytes.
    floats: int


class Layout:
    """Where each rank's parcel is in a bundle."""

    def __init__(self, sizes: Sequence[Size], as_bfloat16: bool) -> None:
        self.sizes, self.as_bfloat16 = sizes, as_bfloat16
        self._width = 2 if as_bfloat16 else 4
        self.lengths = [_padded(note) + _padded(self._width * floats) for note, floats in sizes]
        self._starts = [0, *itertools.accumulate(self.lengths)]
        self.bytes = self._starts[-1]

    def note(self, rank: int) -> slice:
        return slice(start := self._starts[rank], start + self.sizes[rank].note)

    def rows(self, rank: int) -> slice:
        start = self._starts[rank] + _padded(self.sizes[rank].note)
        return slice(start, start + self._width * self.sizes[rank].floats)


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Bundle(NamedTuple):
    layout: Layout
    memory: torch.Tensor  # Of bytes.


class Lane(abc.ABC):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @abc.abstractmethod
    def new_bundle(self, layout: Layout) -> Bundle:
        """The trainer's side. It knows its sizes before the meeting, where it can still refuse."""

    def owners_bundle(self, layout: Layout) -> Bundle:
        """The shard's side, after the meeting. It is good until the next call."""
        return self.new_bundle(layout)

    def lacks_room(self, largest_parcel: int) -> bool:
        """If so, on all ranks alike, they `make_room`; and once all have, they `note_room`."""
        return False

    def make_room(self, largest_parcel: int) -> None:  # noqa: B027
        """So that `owners_bundle` cannot fail."""

    def note_room(self) -> None:  # noqa: B027
        pass

    @abc.abstractmethod
    def put_note(self, bundle: Bundle, rank: int, note: bytes) -> None: ...

    @abc.abstractmethod
    def put_rows(self, bundle: Bundle, rank: int, rows: Rows, share: Share) -> None: ...

    @abc.abstractmethod
    def exchange(self, topic: str, sent: Bundle, taken: Bundle) -> list[memoryview]:
        """Returns the notes that have come."""

    @abc.abstractmethod
    def rows(self, bundle: Bundle, rank: int) -> Rows:
        """As float32."""

    @abc.abstractmethod
    def sum_parts(self, batch: HostBatch, parts: Sequence[Rows], where: Int64s) -> Sums:
        """As `Sums.sum_here`, where this lane's rows arrive."""

    def close(self) -> None:  # noqa: B027
        pass


class HostLane(Lane):
    """Over Gloo."""

    def new_bundle(self, layout: Layout) -> Bundle:
        floats = empty_rows(layout.bytes // 4, 1)  # Recycled, which spares the page faults.
        return Bundle(layout, torch.from_numpy(floats.reshape(-1).view(np.uint8)))

    def put_note(self, bundle: Bundle, rank: int, note: bytes) -> None:
        bundle.memory.numpy().data[bundle.layout.note(rank)] = note

    def put_rows(self, bundle: Bundle, rank: int, rows: Rows, share: Share) -> None:
        out = bundle.memory.numpy().data[bundle.layout.rows(rank)]
        reader_of(rows, share, bundle.layout.as_bfloat16).read_into(out)

    def exchange(self, topic: str, sent: Bundle, taken: Bundle) -> list[memoryview]:
        lengths = taken.layout.lengths, sent.layout.lengths
        self._channel.all_to_all(topic, taken.memory, sent.memory, *lengths)
        data = taken.memory.numpy().data
        return [data[taken.layout.note(rank)] for rank in range(self._channel.size)]

    def rows(self, bundle: Bundle, rank: int) -> Rows:
        data = bundle.memory.numpy()[bundle.layout.rows(rank)]
        if bundle.layout.as_bfloat16:
            return HostRows(from_bfloat16(data.view(np.uint16)))
        return HostRows(data.view(np.float32))

    def sum_parts(self, batch: HostBatch, parts: Sequence[Rows], where: Int64s) -> Sums:
        return sum_parts(batch, parts, where)
