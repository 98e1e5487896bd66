"""Tells, at a cost that does not grow with the table, whether a module's buffers were written."""

from collections.abc import Sequence

import torch


class Stamp:
    """torch counts most writes, but none through `.data`, NumPy or a collective.

    For those we keep a sample. Other IDs show in the buckets' first slots, which fill first. An
    earlier state of the same run shows in the slot that was used last.
    """

    def __init__(self, buffers: Sequence[torch.Tensor], slots_per_bucket: int, newest: int) -> None:
        slots = torch.arange(0, len(buffers[0]) + 1, slots_per_bucket, device=buffers[0].device)
        slots[-1:].fill_(newest)
        self.newest, self._slots = newest, slots
        self._versions, self._sample = _versions(buffers), self._sampled(buffers)

    def fits(self, buffers: Sequence[torch.Tensor]) -> bool:
        same = _versions(buffers) == self._versions
        return same and torch.equal(self._sampled(buffers), self._sample)

    def _sampled(self, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([buffer.index_select(0, self._slots) for buffer in buffers])


def _versions(buffers: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(buffer.data_ptr(), buffer._version) for buffer in buffers]
