"""`extra`: a nest of tensors and plain values, as one safetensors file and with no pickle.

The tensor "structure" is UTF-8 JSON. In it, a value that JSON holds exactly stands as itself, and
any other as [kind, content].
"""

import base64
import collections
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from zch.checkpoint.files import File, PathLike
from zch.checkpoint.manifest import damaged
from zch.checkpoint.reader import open_checkpoint
from zch.checks import show
from zch.core.ids import is_plain
from zch.errors import InvalidInput

_STRUCTURE = "structure"
# Subclasses come before their bases.
_SEQUENCES: dict[str, type] = {
    "size": torch.Size,
    "tuple": tuple,
    "list": list,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, type] = {
    "counter": collections.Counter,
    "ordered_dict": collections.OrderedDict,
    "dict": dict,
}


class _Encoder:
    def __init__(self, gathered: Mapping[int, torch.Tensor]) -> None:
        self._gathered = gathered
        self.tensors: dict[str, torch.Tensor] = {}
        # Tied weights are stored once. Holding the original keeps its address from being reused.
        self._seen: dict[object, tuple[str, torch.Tensor]] = {}

    def encode(self, value: Any, where: str) -> Any:
        value = self._gathered.get(id(value), value)
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, int) and value.bit_length() > 1024:
            return ["int", hex(value)]  # Python limits the digits of a decimal.
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return ["float", value.hex()]
        if isinstance(value, bytes):
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, torch.dtype | torch.device):
            return [type(value).__name__, str(value).removeprefix("torch.")]
        if isinstance(value, torch.Tensor) and _is_storable(value):
            if not _survives(value.dtype):
                raise InvalidInput(f"{where} is of {value.dtype}, which safetensors lacks; cast it")
            return ["tensor", self._store(value)]
        if isinstance(value, np.ndarray) and _is_plain_array(value):
            native = np.array(value, value.dtype.newbyteorder("=").str)
            return ["array", self._store(torch.from_numpy(native))]
        for kind, sequence in _SEQUENCES.items():
            if isinstance(value, sequence):
                items: Any = value
                return [kind, [self.encode(v, f"{where}[{i}]") for i, v in enumerate(items)]]
        for kind, mapping in _MAPPINGS.items():
            if isinstance(value, mapping):
                return [kind, self._encode_mapping(value, where)]
        raise InvalidInput(
            f"{where} is a {type(value).__name__}, but extra holds only dense tensors and plain "
            "values; pass its state_dict(), or convert it"
        )

    def _encode_mapping(self, mapping: Any, where: str) -> Any:
        pairs = [
            [self.encode(key, f"a key of {where}"), self.encode(value, f"{where}[{show(key)}]")]
            for key, value in mapping.items()
        ]
        # A state_dict keeps its modules' versions in this attribute.
        return [pairs, self.encode(getattr(mapping, "__dict__", {}).get("_metadata"), where)]

    def _store(self, tensor: torch.Tensor) -> str:
        view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        key = (tensor.device, tensor.data_ptr(), view)
        if key not in self._seen:
            name = str(len(self.tensors))
            self._seen[key] = name, tensor
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self.tensors[name] = copy.copy_(tensor.detach())
        return self._seen[key][0]


def _is_storable(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
        return False
    whole = type(tensor.detach()) is torch.Tensor  # Not a DTensor or a ShardedTensor.
    return whole and is_plain(tensor)


def _is_plain_array(array: Any) -> bool:
    masked = isinstance(array, np.ma.MaskedArray)
    return array.dtype.kind in "biuf" and array.dtype.itemsize <= 8 and not masked


@functools.cache
def _survives(dtype: torch.dtype) -> bool:
    """The library's dtypes vary by release, and it writes some that it cannot read back."""
    probe = torch.zeros(16, dtype=torch.uint8).view(dtype)
    try:
        back = safetensors.torch.load(safetensors.torch.save({"probe": probe}))["probe"]
    except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
        return False
    return (back.dtype, back.shape) == (dtype, probe.shape)


def tensors_in(extra: Any) -> list[torch.Tensor]:
    """Each once, in an order that follows from the structure."""
    found, seen, stack = [], set(), [extra]
    while stack:
        if id(value := stack.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, dict | list | tuple):
            stack.extend(value.values() if isinstance(value, dict) else value)
    return found


def encode_extra(extra: Any, gathered: Mapping[int, torch.Tensor] | None = None) -> bytes:
    """`gathered` has the whole of each DTensor, by the DTensor's id."""
    encoder = _Encoder(gathered or {})
    try:
        structure = json.dumps(encoder.encode(extra, "extra")).encode()
    except RecursionError:
        raise InvalidInput("extra contains itself, or is nested too deeply; flatten it") from None
    encoder.tensors[_STRUCTURE] = torch.frombuffer(bytearray(structure), dtype=torch.uint8)
    return safetensors.torch.save(encoder.tensors)


def _decode(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if not isinstance(node, list):
        return node
    kind, content = node
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_decode(item, tensors) for item in content)
    if kind in _MAPPINGS:
        pairs, metadata = content
        mapping = _MAPPINGS[kind]({_decode(k, tensors): _decode(v, tensors) for k, v in pairs})
        if metadata is not None and kind != "dict":
            mapping._metadata = _decode(metadata, tensors)
        return mapping
    leaves: dict[str, Any] = {
        "int": lambda text: int(text, 16),
        "float": float.fromhex,
        "bytes": base64.b64decode,
        "device": torch.device,
        "dtype": _dtype_named,
        "tensor": tensors.__getitem__,
        "array": lambda name: tensors[name].numpy(),
    }
    return leaves[kind](content)


def _dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch)[name], torch.dtype):
        raise ValueError(f"{show(name)} is no dtype")
    return dtype


def load_extra(path: PathLike) -> Any:
    """What was passed to `Store.save` as `extra`, with its tensors on the CPU; None if nothing."""
    with open_checkpoint(path) as checkpoint:
        if (entry := checkpoint.manifest.extra) is None:
            return None
        with File.open_checked(checkpoint.directory, entry, checkpoint.files) as file:
            try:
                # Not load_file, whose tensors map the file, and which takes only UTF-8 paths.
                tensors = safetensors.torch.load(bytes(file.read(0, entry.size)))
                return _decode(json.loads(tensors[_STRUCTURE].numpy().tobytes()), tensors)
            except (
                safetensors.SafetensorError,
                ValueError,
                TypeError,
                LookupError,
                RuntimeError,
                ArithmeticError,
            ) as error:
                raise damaged(file.path, error) from None
