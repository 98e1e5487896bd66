"""Rounding to bfloat16 in tensor operations, with the bits of csrc/common/rounding.hpp."""

import torch
from torch import Tensor

_MOST = torch.finfo(torch.bfloat16).max


def nearest(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 weights, in a table's own dtype."""
    return weights if dtype == torch.float32 else weights.clamp(-_MOST, _MOST).to(dtype)


def dithered(weights: Tensor, dithers: Tensor) -> Tensor:
    """Stochastic rounding. `dithers` has the word of each row's `Dither`."""
    columns = torch.arange(weights.shape[1], device=weights.device)
    words = dithers[:, None]
    noise = ((words + (words >> 32) * columns) >> 16 & 0xFFFF).int()
    bits = weights.clamp(-_MOST, _MOST).view(torch.int32) + noise
    rounded = (bits >> 16).short().view(torch.bfloat16)
    return rounded.masked_fill_(weights.isnan(), torch.nan)
