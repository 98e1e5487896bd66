"""Which bags of a `KeyedJaggedTensor` each output reads."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from zch.checks import show
from zch.engine.tensor.copies import download
from zch.errors import InvalidInput
from zch.nn.keyed_jagged import check_is_keyed_jagged, offsets_from


def keyed_jagged(inputs: Any) -> Any:
    """TorchRec's collections also take a TensorDict."""
    check_is_keyed_jagged(jagged := maybe_td_to_kjt(inputs))
    return jagged


def places_of(wanted: Sequence[str], keys: Sequence[str], what: str = "keys") -> list[int]:
    place = {key: at for at, key in enumerate(keys)}
    if lacking := [key for key in wanted if key not in place]:
        raise InvalidInput(
            f"the KeyedJaggedTensor's {what} lack {show(lacking)}; they are {show(list(keys))}"
        )
    return [place[key] for key in wanted]


def inverse_indices(jagged: Any, keys: Sequence[str]) -> Tensor | None:
    """Of a variable batch, a line per key: which of the key's bags each sample has."""
    if (inverse := jagged.inverse_indices_or_none()) is None:
        return None
    names, indices = inverse
    if indices.dim() != 2 or indices.shape[0] != len(names) or indices.is_floating_point():
        raise InvalidInput(
            f"inverse_indices must have a line of integers for each of its {len(names)} keys, not "
            f"{indices.dtype} of shape {tuple(indices.shape)}"
        )
    lines: Tensor = indices[places_of(keys, names, "inverse_indices")].long()
    return lines


def spelled_out(jagged: Any, names: list[str], keys: list[int], inverse: Tensor | None) -> Any:
    """A batch with a key for each output, and with `inverse` a bag for each sample.

    Only IDs are copied. So a variable batch trains to the very bits of the full one.
    """
    values, lengths, weights = jagged.values(), jagged.lengths().long(), jagged.weights_or_none()
    strides, device = jagged.stride_per_key(), values.device
    firsts = [0, *itertools.accumulate(strides)]
    if inverse is None:
        bags = torch.cat([torch.arange(firsts[k], firsts[k + 1], device=device) for k in keys])
        counts, is_stray = [strides[key] for key in keys], bags < 0
    else:
        first, stride = torch.tensor([(firsts[k], strides[k]) for k in keys], device=device).T
        inverse = inverse.to(device)
        bags, counts = (first[:, None] + inverse).flatten(), [inverse.shape[1]] * len(keys)
        is_stray = ((inverse < 0) | (inverse >= stride[:, None])).flatten()
    is_stray = is_stray | (bags >= len(lengths))
    sizes = torch.cat([lengths, lengths.new_zeros(1)])[bags.masked_fill(is_stray, len(lengths))]
    # One wait for a GPU brings all that the host must know.
    facts = [sizes.sum(), is_stray.sum(), (lengths < 0).sum(), lengths.sum() - len(values)]
    total, strays, *wrong = download(torch.stack(facts)).tolist()
    if any(wrong):
        offsets_from(lengths, len(values))
    if strays:
        raise InvalidInput(
            f"the KeyedJaggedTensor lacks {strays:,} bags that its strides or inverse_indices "
            "name; an index counts within the bags of its own key"
        )
    shifts = (lengths.cumsum(0) - lengths)[bags] - (sizes.cumsum(0) - sizes)
    sources = shifts.repeat_interleave(sizes, output_size=total)
    sources += torch.arange(total, device=device)
    weights = None if weights is None else weights[sources]
    return KeyedJaggedTensor(names, values[sources], weights, sizes, stride_per_key=counts)
