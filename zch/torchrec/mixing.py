"""TorchRec sends a value to the rank of `value mod 768`, so IDs travel mixed. Mixing is one to one.

In tensor operations, so that IDs on a GPU stay there until they have reached their rank.
"""

from collections.abc import Iterable
from typing import Any

import torch

from zch.checks import show
from zch.errors import InvalidInput

_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _shifted(values: torch.Tensor, bits: int) -> torch.Tensor:
    return (values >> bits).bitwise_and_((1 << (64 - bits)) - 1)


def _refuse_tracing(value: object) -> None:
    if isinstance(value, torch.fx.Proxy):
        raise InvalidInput(
            "torch.fx cannot trace zch's mixing or its index. Call mix_ids on the batch before it "
            "enters the model, and make the collection a leaf module of the tracer"
        )


def mix(ids: torch.Tensor) -> torch.Tensor:
    _refuse_tracing(ids)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise InvalidInput(f"IDs must be integers, not {ids.dtype}; floats lose their low bits")
    values = ids.to(torch.int64)
    values = _shifted(values, 30).bitwise_xor_(values).mul_(_signed(_FIRST))
    values = _shifted(values, 27).bitwise_xor_(values).mul_(_signed(_SECOND))
    return _shifted(values, 31).bitwise_xor_(values)


def unmix(mixed: torch.Tensor) -> torch.Tensor:
    def unshift(values: torch.Tensor, bits: int) -> torch.Tensor:
        return _shifted(values, bits).bitwise_xor_(_shifted(values, 2 * bits)).bitwise_xor_(values)

    _refuse_tracing(mixed)
    if mixed.dtype != torch.int64:
        raise InvalidInput(
            f"mixed IDs are int64, not {mixed.dtype}; with need_preprocess=False, pass the "
            "features through zch.torchrec.mix_ids"
        )
    values = unshift(mixed, 31).mul_(_signed(pow(_SECOND, -1, 2**64)))
    return unshift(unshift(values, 27).mul_(_signed(pow(_FIRST, -1, 2**64))), 30)


def mix_ids(features: Any, keys: Iterable[str] | None = None) -> Any:
    """A KeyedJaggedTensor with mixed IDs, for a collection with `need_preprocess=False`.

    It keeps the weights, which TorchRec's own sharded preprocessing drops.

    Args:
        keys: The features to mix, if others go to tables that are not zch's. By default, all.
    """
    names, values = features.keys(), mix(features.values())
    if keys is not None:
        chosen = [keys] if isinstance(keys, str) else list(keys)
        for name in set(chosen) - set(names):
            raise InvalidInput(f"there is no feature {show(name)} among {show(names)}")
        offsets = features.offset_per_key()
        for name, start, stop in zip(names, offsets, offsets[1:], strict=False):
            if name not in chosen:
                values[start:stop] = features.values()[start:stop]
    variable = features.variable_stride_per_key()
    return type(features)(
        keys=names,
        values=values,
        weights=features.weights_or_none(),
        lengths=features.lengths(),
        stride=None if variable else features.stride(),
        stride_per_key_per_rank=features.stride_per_key_per_rank() if variable else None,
        inverse_indices=features.inverse_indices_or_none(),
    )
