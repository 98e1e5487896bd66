"""Rows on a device, and the copies between it and the host."""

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
    # torch recycles pinned buffers, each once the copy from it has finished.
    dtype = getattr(torch, array.dtype.name)
    staging = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
    staging.numpy()[...] = array
    return staging.to(device, non_blocking=True)


def download(tensor: torch.Tensor) -> NDArray[Any]:
    if tensor.device.type != "cuda" or tensor.nbytes > _MOST_PINNED_BYTES:
        return tensor.contiguous().numpy(force=True)
    staging = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    staging.copy_(tensor.detach(), non_blocking=True)
    torch.cuda.current_stream(tensor.device).synchronize()
    return staging.numpy()


def joined(parts: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """End to end, with no copy of a lone one."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.float32, device=device)
