"""Work on bags that arrive as TorchRec's `KeyedJaggedTensor`."""

import logging
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from zch.tools.bench.pooled import Pooled
from zch.tools.bench.traffic import Positions

# TorchRec makes torch warn of a call between the two, which would break our line of progress.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class Jagged(Pooled):
    def batch(self, positions: Positions) -> tuple[Any, Tensor]:
        """Each is used once, as a data loader's is: the tensor caches what a module asks of it."""
        bags, dense = super().batch(positions)
        return keyed(list(bags), [ids for ids, _ in bags.values()], len(dense)), dense


def keyed(names: list[str], values: list[Tensor], samples: int) -> Any:
    """Each feature's bags have one size."""
    lengths = torch.cat([torch.full((samples,), len(ids) // samples) for ids in values])
    return KeyedJaggedTensor.from_lengths_sync(names, torch.cat(values), lengths.int())
