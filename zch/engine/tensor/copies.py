"""Rows on a device, and the copies between it and the host."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from zch.core.native import Floats
from zch.core.rows import Rows

# torch keeps every pinned buffer for reuse, so bulk copies go without one.
_MOST_PINNED_BYTES = 64 * 2**20


class DeviceRows:
    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor  # Flat.

    def flat(self) -> Floats:
        return download(self.tensor)


def tensor_of(rows: Rows, device: torch.device) -> torch.Tensor:
    """Flat, on the device. Rows that are on a device already do not pass through the host."""
    return upload(rows.tensor if isinstance(rows, DeviceRows) else rows.flat(), device)


def upload(array: NDArray[np.generic] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """It may share the array's memory. To a GPU it goes through a pinned buffer, without a wait."""
    if isinstance(array, torch.Tensor):
        return array.to(device)
    if device.type != "cuda" or array.nbytes > _MOST_PINNED_BYTES:
        return torch.from_numpy(np.require(array, requirements=("C", "W"))).to(device)
    return _pinned_copy(array).to(device, non_blocking=True)


def upload_into(target: torch.Tensor, array: NDArray[np.generic]) -> None:
    """For a piece of a tensor on a GPU."""
    target.copy_(_pinned_copy(array), non_blocking=True)


class LaterUpload:
    """The memory for a copy to a GPU, taken while a failure still loses nothing."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.empty(size, dtype=dtype, device=device)
        self._staging = _pinned((size,), dtype)

    def send(self, array: NDArray[np.generic]) -> None:
        """Once only."""
        self._staging.numpy()[...] = array
        self.tensor.copy_(self._staging, non_blocking=True)


class Download:
    """Copies of one device's tensors, on their way to the host. No one may change those meanwhile.

    A GPU's go on a stream of their own, so they hold up no kernel. They arrive in the order in
    which they began, so to wait for a later one is to wait for all before it.
    """

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._event: torch.cuda.Event | None = None
        if (device := tensors[0].device).type != "cuda":
            self._copies = [tensor.detach().cpu() for tensor in tensors]
            return
        self._copies = [_pinned(tensor.shape, tensor.dtype) for tensor in tensors]
        with torch.cuda.device(device):
            stream = _copy_stream(device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for copy, tensor in zip(self._copies, tensors, strict=True):
                    copy.copy_(tensor.detach(), non_blocking=True)
                    tensor.record_stream(stream)
            self._event = stream.record_event()

    def is_done(self) -> bool:
        return self._event is None or self._event.query()

    def tensors(self) -> list[torch.Tensor]:
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return self._copies

    def arrays(self) -> list[NDArray[Any]]:
        return [copy.numpy() for copy in self.tensors()]


def download(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.device.type != "cuda" or tensor.nbytes > _MOST_PINNED_BYTES:
        return tensor.contiguous().numpy(force=True)
    return Download(tensor).arrays()[0]


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _pinned(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """torch recycles pinned buffers, each once the copies that use it have finished."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def _pinned_copy(array: NDArray[np.generic]) -> torch.Tensor:
    staging = _pinned(array.shape, getattr(torch, array.dtype.name))
    staging.numpy()[...] = array
    return staging


def joined(parts: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """End to end, with no copy of a lone one."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.float32, device=device)
