"""Rows and gradients that go from GPU to GPU, over NCCL. Only the notes come to the host."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from zch.core.batch import HostBatch, Share
from zch.core.native import Int64s
from zch.core.pooling import Sums
from zch.core.rows import Rows
from zch.engine.cuda.gpu import Gpu
from zch.engine.cuda.rows import GpuRows
from zch.engine.cuda.sums import sum_parts
from zch.engine.tensor.copies import Download, tensor_of, upload_into
from zch.transport.collective.channel import Channel
from zch.transport.collective.lane import Bundle, Lane, Layout

_POLL_SECONDS = 20e-6


class GpuLane(Lane):
    """A rank whose GPU is full could not even take part in the all-to-all, and so not refuse.

    So each keeps *room* for a parcel from every rank, of a size that all have agreed on.
    """

    def __init__(self, channel: Channel, gpu: Gpu, nccl: Any) -> None:
        super().__init__(channel)
        self._gpu, self._nccl = gpu, nccl
        self._room, self._agreed = gpu.empty(0, torch.uint8), 0

    def new_bundle(self, layout: Layout) -> Bundle:
        with self._gpu.turn():
            return Bundle(layout, self._gpu.empty(layout.bytes, torch.uint8))

    def owners_bundle(self, layout: Layout) -> Bundle:
        return Bundle(layout, self._room[: layout.bytes])

    def lacks_room(self, largest_parcel: int) -> bool:
        return largest_parcel > self._agreed

    def make_room(self, largest_parcel: int) -> None:
        with self._gpu.turn():
            self._room, self._agreed = self._gpu.empty(0, torch.uint8), 0
            size = self._channel.size * (largest_parcel + largest_parcel // 4)
            self._room = self._gpu.empty(size, torch.uint8)

    def note_room(self) -> None:
        self._agreed = len(self._room) // self._channel.size

    def put_note(self, bundle: Bundle, rank: int, note: bytes) -> None:
        with self._gpu.turn():
            upload_into(bundle.memory[bundle.layout.note(rank)], np.frombuffer(note, np.uint8))

    def put_rows(self, bundle: Bundle, rank: int, rows: Rows, share: Share) -> None:
        gpu, place = self._gpu, bundle.layout.rows(rank)
        with gpu.turn():
            gpu.keep([values := tensor_of(rows, gpu.device)])
            if bundle.layout.as_bfloat16:  # It writes whole words, for which a parcel is padded.
                words = bundle.memory[place.start :][: -(-len(values) // 4) * 8].view(torch.int64)
                gpu.run("round_to_bfloat16", len(words), values, len(values), words)
            else:
                bundle.memory[place].view(torch.float32).copy_(values)

    def exchange(self, topic: str, sent: Bundle, taken: Bundle) -> list[memoryview]:
        layout = taken.layout
        try:
            with self._gpu.turn():
                self._gpu.keep([sent.memory, taken.memory])
                lengths = layout.lengths, sent.layout.lengths
                work = self._nccl.alltoall_base(taken.memory, sent.memory, *lengths)
            self._wait_for(work)
        except (RuntimeError, TimeoutError) as error:
            self._nccl.abort()
            raise self._channel.lost(topic, error) from None
        with self._gpu.turn():
            copy = Download(*(taken.memory[layout.note(r)] for r in range(self._channel.size)))
        return [note.data for note in copy.arrays()]

    def _wait_for(self, work: Any) -> None:
        """Given a timeout, NCCL's own `wait` sleeps a millisecond at a time."""
        end = time.monotonic() + self._channel.timeout
        while not work.is_completed():
            if time.monotonic() > end:
                raise TimeoutError("NCCL's all-to-all did not end")
            time.sleep(_POLL_SECONDS)
        with self._gpu.turn():
            work.wait()

    def rows(self, bundle: Bundle, rank: int) -> Rows:
        dtype = torch.bfloat16 if bundle.layout.as_bfloat16 else torch.float32
        with self._gpu.turn():
            return GpuRows(self._gpu, bundle.memory[bundle.layout.rows(rank)].view(dtype).float())

    def sum_parts(self, batch: HostBatch, parts: Sequence[Rows], where: Int64s) -> Sums:
        return sum_parts(self._gpu, batch, parts, where)

    def close(self) -> None:
        self._nccl.abort()  # Nothing is under way, and `shutdown` would wait for the other ranks.
        self._room = self._gpu.empty(0, torch.uint8)
