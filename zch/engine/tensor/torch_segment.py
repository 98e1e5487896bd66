"""The torch backend: rows and optimizers in plain tensor operations. The readable reference.

Each operation rounds once, and none is fused (no `addcmul`, no `alpha=`). A fused one may round
differently in a kernel's vector body than in its tail, so a row's bits would follow its place in
the batch, and with it the world size.
"""

from typing import NamedTuple

import numpy as np
import torch

from zch.core.declarations import state_dim
from zch.engine.tensor.rounding import dithered
from zch.optim import FTRL, SGD, Adagrad, AdamW, Custom, RowwiseAdagrad, RowwiseAdam
from zch.tables import Table


class Rates(NamedTuple):
    """What travels with a step."""

    lr: float
    momentum: float
    step: int


class TorchSegment:
    """A fixed number of rows, for tables with the dim and the optimizer of `like`."""

    def __init__(self, like: Table, rows: int, device: torch.device) -> None:
        self._optimizer = like.optimizer
        self.weights = torch.empty(rows, like.dim, dtype=getattr(torch, like.dtype), device=device)
        self.state = torch.empty(rows, state_dim(like), dtype=torch.float32, device=device)

    def read(self, index: torch.Tensor) -> torch.Tensor:
        return self.weights[index].float()

    def apply(
        self,
        index: torch.Tensor,
        gradient: torch.Tensor,
        rates: Rates,
        dithers: torch.Tensor | None,
    ) -> None:
        """`index` names each row at most once. Only rows in bfloat16 have `dithers`."""
        if isinstance(self._optimizer, Custom):  # It has run in the prepare.
            return
        weights, self.state[index] = self._updated(
            self.read(index), self.state[index], gradient, rates
        )
        self.weights[index] = weights if dithers is None else dithered(weights, dithers)

    def _updated(
        self, weights: torch.Tensor, state: torch.Tensor, gradient: torch.Tensor, rates: Rates
    ) -> tuple[torch.Tensor, torch.Tensor]:
        optimizer, (lr, momentum, step) = self._optimizer, rates
        assert not isinstance(optimizer, Custom)
        if isinstance(optimizer, FTRL):
            return _ftrl(optimizer, weights, state, gradient, lr)
        if isinstance(optimizer, AdamW):
            weights = weights * (1 - lr * optimizer.weight_decay)
        elif optimizer.weight_decay:
            gradient = gradient + weights * optimizer.weight_decay

        if isinstance(optimizer, SGD):
            if optimizer.momentum:
                gradient = state = state * momentum + gradient
            move = gradient * lr
        elif isinstance(optimizer, Adagrad | RowwiseAdagrad):
            squares = gradient * gradient
            state = state + (squares if isinstance(optimizer, Adagrad) else _row_means(squares))
            move = gradient / (state.sqrt() + optimizer.eps) * lr
        else:
            beta1, beta2 = momentum, optimizer.betas[1]
            mean, square = state.tensor_split([weights.shape[1]], dim=1)
            squares = gradient * gradient
            squares = _row_means(squares) if isinstance(optimizer, RowwiseAdam) else squares
            mean = mean * beta1 + gradient * (1 - beta1)
            square = square * beta2 + squares * (1 - beta2)
            state = torch.cat([mean, square], dim=1)
            root = square.sqrt() / (1 - beta2**step) ** 0.5
            move = mean / (root + optimizer.eps) * (lr / (1 - beta1**step))
        return weights - move, state


def _ftrl(
    optimizer: FTRL, weights: torch.Tensor, state: torch.Tensor, gradient: torch.Tensor, lr: float
) -> tuple[torch.Tensor, torch.Tensor]:
    if np.float32(lr) == 0:
        return weights, state
    z, old_squares = state.chunk(2, dim=1)
    squares = old_squares + gradient * gradient
    z = z + (gradient - (squares.sqrt() - old_squares.sqrt()) / lr * weights)
    divisor = (squares.sqrt() + optimizer.beta) / lr + optimizer.l2
    return (z.clamp(-optimizer.l1, optimizer.l1) - z) / divisor, torch.cat([z, squares], dim=1)


def _row_means(values: torch.Tensor) -> torch.Tensor:
    """By folding in halves, as the order of `mean` depends on the number of rows."""
    dim = values.shape[1]
    sums = torch.nn.functional.pad(values, (0, (1 << (dim - 1).bit_length()) - dim))
    while sums.shape[1] > 1:
        sums = torch.add(*sums.chunk(2, dim=1))
    return sums / dim
