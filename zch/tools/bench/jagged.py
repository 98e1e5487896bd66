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
        values = [ids for ids, _ in bags.values()]
        lengths = [torch.full((len(dense),), len(ids) // len(dense)) for ids in values]
        features = KeyedJaggedTensor.from_lengths_sync(
            list(bags), torch.cat(values), torch.cat(lengths).int()
        )
        return features, dense
