"""From what users hold to int64 IDs."""

import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import xxhash

from zch import optional
from zch.checks import show
from zch.core.native import Int64s
from zch.core.routing import buckets_of
from zch.core.tracing import refuse_tracing
from zch.errors import InvalidInput
from zch.limits import MAX_IDS_PER_CALL

if TYPE_CHECKING:
    import torch

_REMEDY = "Pass integers: a float loses the low bits of a large ID. For text, use zch.ids_of"


def as_ids(values: Any, what: str = "IDs", limit: int = MAX_IDS_PER_CALL) -> Int64s:
    """Any integer tensor, array or list as C-contiguous int64. It may share the input's memory."""
    refuse_tracing(values)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(values, torch.Tensor):
        ids: Int64s | None = ready_array(values, torch.int64)
        if ids is not None:
            _check_count(ids.size, what, limit)
            return ids
        values = _from_tensor(values, what, limit)
    elif not isinstance(values, np.ndarray) or values.dtype == object:
        values = _from_sequence(values, what)
    elif type(values) is not np.ndarray and np.ma.is_masked(values):
        raise InvalidInput(f"{what} have masked entries; fill them with an ID, or leave them out")
    _check_count(values.size, what, limit)
    if values.dtype.kind not in "iu" and values.size:
        raise InvalidInput(f"{what} have dtype {values.dtype}. {_REMEDY}")
    # From uint64 this wraps around, which keeps all 64 bits.
    return np.require(values, np.int64, ("C", "A", "E"))


def _check_count(count: int, what: str, limit: int = MAX_IDS_PER_CALL) -> None:
    if count > limit:
        raise InvalidInput(
            f"{count:,} {what} exceed the limit of {limit:,} a call; split the batch"
        )


def is_plain(tensor: "torch.Tensor") -> bool:
    """Whether NumPy can hold its values as they are."""
    import torch

    special = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return tensor.layout == torch.strided and not special


def ready_array(values: Any, dtype: "torch.dtype") -> Any:
    """A tensor's own memory, in the usual case that the kernels can read it there; else None."""
    if type(values) is not sys.modules["torch"].Tensor or values.dtype is not dtype:
        return None
    if not values.is_cpu:
        return None
    try:
        array = (values.detach() if values.requires_grad else values).numpy()
    except (RuntimeError, TypeError):
        return None
    return array if array.flags.carray else None


def _from_tensor(tensor: "torch.Tensor", what: str, limit: int) -> Any:
    if tensor.is_nested:
        raise InvalidInput(f"{what} must be a dense tensor here; pass the nested one's values()")
    if not is_plain(tensor):
        raise InvalidInput(f"{what} must be a dense tensor that holds data")
    _check_count(tensor.numel(), what, limit)
    if tensor.numel() == 0:  # torch.tensor([]) is float32.
        return np.empty(tensor.shape, np.int64)
    if tensor.is_floating_point() or tensor.is_complex():
        raise InvalidInput(f"{what} have dtype {tensor.dtype}. {_REMEDY}")
    return tensor.numpy(force=True)


def _from_sequence(values: Any, what: str) -> Any:
    if isinstance(values, range):  # `len` overflows on a huge one.
        _check_count(-((values.start - values.stop) // values.step), what)
    elif isinstance(values, list | tuple):
        _check_count(len(values), what)
    elif isinstance(values, Set | Mapping | Iterator):
        raise InvalidInput(f"{what} are a {type(values).__name__}; pass list(...) of them")
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInput(f"{what} must be integers in a rectangular shape: {error}") from None
    if array.dtype.kind in "iub":
        return array
    # NumPy reads [-1, 2**63] as floats, so look at each value.
    array = np.asarray(values, dtype=object)
    return np.array([_id_of_integer(v, what) for v in array.flat], np.int64).reshape(array.shape)


def _id_of_integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InvalidInput(f"{what} include {show(value)}. {_REMEDY}")
    number = operator.index(value)
    if not -(2**63) <= number < 2**64:
        raise InvalidInput(f"{what} include {show(number)}, which does not fit in 64 bits")
    return number - 2**64 if number >= 2**63 else number


def hash_text(text: str | bytes) -> int:
    """XXH64 of the UTF-8 bytes, unsigned."""
    data = text.encode("utf-8", "surrogatepass") if isinstance(text, str) else text
    return xxhash.xxh64_intdigest(data)


@overload
def ids_of(keys: Iterable[Any], *, numpy: Literal[False] = False) -> "torch.Tensor": ...
@overload
def ids_of(keys: Iterable[Any], *, numpy: Literal[True]) -> Int64s: ...
def ids_of(keys: Iterable[Any], *, numpy: bool = False) -> "torch.Tensor | Int64s":
    """The int64 IDs of text keys, the same in every process and release.

    Text and bytes are hashed exactly as given: case and spaces count. An integer stays itself.
    With `numpy`, the result is an array, and torch is not needed.
    """
    refuse_tracing(keys)
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidInput(f"ids_of takes a list of keys; write ids_of([{show(keys)}])")
    array = np.asarray(keys if hasattr(keys, "shape") else list(keys), dtype=object)
    ids = np.empty(array.size, np.int64)
    for position, key in enumerate(array.flat):
        if isinstance(key, bool) or not isinstance(key, str | bytes | int | np.integer):
            raise InvalidInput(
                f"key {position} is {show(key)}, but ids_of takes text, bytes and integers; "
                'pass rows of equal length, and give missing values a name, such as ""'
            )
        ids[position] = _id_of_integer(
            hash_text(key) if isinstance(key, str | bytes) else key, "keys"
        )
    return ids.reshape(array.shape) if numpy else _tensor_of(ids.reshape(array.shape))


@overload
def bucket_of(ids: Any, *, numpy: Literal[False] = False) -> "torch.Tensor": ...
@overload
def bucket_of(ids: Any, *, numpy: Literal[True]) -> Int64s: ...
def bucket_of(ids: Any, *, numpy: bool = False) -> "torch.Tensor | Int64s":
    """Each ID's bucket, from 0 to 767, as an int64 tensor of the same shape, or a `numpy` array."""
    buckets = buckets_of(as_ids(ids))
    return buckets if numpy else _tensor_of(buckets, beside=ids)


def _tensor_of(array: Int64s, beside: Any = None) -> "torch.Tensor":
    if "torch" not in sys.modules:
        optional.require("torch", "a result as a tensor", "pass numpy=True")
    import torch

    tensor = torch.from_numpy(array)
    return tensor.to(beside.device) if isinstance(beside, torch.Tensor) else tensor
