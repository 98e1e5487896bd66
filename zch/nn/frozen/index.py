"""Finds IDs in a fixed number of gathers, with no `searchsorted`, which ONNX lacks.

    starts:  | 0     | 2 | 2        | 5   |      a table's cells; the top bits of a key pick one
    keys:    | -9 -4 |   | 1  2  6  | ... |      mixed IDs, ascending within each table

A cell has two keys on average, and a binary search of a few steps looks through it. `mix` is a
bijection, so equal keys are equal IDs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from zch.nn.frozen.formulas import bits, mix

_KEYS_PER_CELL = 2


def sorted_keys(ids: Tensor) -> tuple[Tensor, Tensor]:
    """One table's keys, and the position in `ids` of each."""
    keys, order = mix(ids).sort()
    return keys, order


class FrozenIndex(torch.nn.Module):
    """An ID's place counts through all tables' keys. An unknown ID's is `size`."""

    keys: Tensor
    starts: Tensor
    first_cells: Tensor
    cell_counts: Tensor

    def __init__(self, keys_by_table: Sequence[Tensor]) -> None:
        super().__init__()
        counts = torch.tensor([len(keys) // _KEYS_PER_CELL + 1 for keys in keys_by_table])
        sizes = torch.cat(
            [
                _cell_of(keys, count).bincount(minlength=int(count))
                for keys, count in zip(keys_by_table, counts, strict=True)
            ]
        )
        self.size, self._steps = int(sizes.sum()), max(0, int(sizes.max()) - 1).bit_length()
        room = torch.zeros(2**self._steps, dtype=torch.int64)  # A search may look past the end.
        self.register_buffer("keys", torch.cat([*keys_by_table, room]))
        self.register_buffer("starts", torch.cat([room[:1], sizes.cumsum(0)]))
        self.register_buffer("first_cells", counts.cumsum(0) - counts)
        self.register_buffer("cell_counts", counts)

    def forward(self, keys: Tensor, tables: Tensor) -> Tensor:
        cells = self.first_cells[tables] + _cell_of(keys, self.cell_counts[tables])
        places, stops = self.starts[cells], self.starts[cells + 1]
        for step in reversed(range(self._steps)):
            ahead = places + 2**step
            places = torch.where((ahead < stops) & (self.keys[ahead] <= keys), ahead, places)
        return torch.where((places < stops) & (self.keys[places] == keys), places, self.size)


def _cell_of(keys: Tensor, cells: Tensor) -> Tensor:
    """It rises with the signed key. With fewer than 2^32 cells, the product cannot overflow."""
    return ((bits(keys, 33) ^ 2**30) * cells) >> 31
