"""`arrays`' operations for rows on a GPU, and the copies between it and the host."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch

from zch.core.native import Int32s

T = TypeVar("T")

# torch keeps every pinned buffer for reuse, so bulk copies go without one.
_MOST_PINNED_BYTES = 64 * 2**20


def is_host(device: torch.device) -> bool:
    """Whether rows for this device are NumPy arrays, for the native kernels."""
    return device.type == "cpu"


def upload(array: Any, device: torch.device) -> torch.Tensor:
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


def download(tensor: torch.Tensor) -> Any:
    if tensor.device.type != "cuda" or tensor.nbytes > _MOST_PINNED_BYTES:
        return tensor.contiguous().numpy(force=True)
    staging = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    staging.copy_(tensor.detach(), non_blocking=True)
    torch.cuda.current_stream(tensor.device).synchronize()
    return staging.numpy()


def placed(rows: Any, device: torch.device) -> Any:
    """Rows in the form in which `arrays` works on them at that device."""
    if not is_host(device):
        return upload(rows, device).detach().contiguous()
    return download(rows) if isinstance(rows, torch.Tensor) else rows


def as_tensor(rows: Any) -> torch.Tensor:
    return rows if isinstance(rows, torch.Tensor) else torch.from_numpy(rows)


def gather(rows: torch.Tensor, index: Int32s) -> torch.Tensor:
    return rows.index_select(0, upload(index, rows.device))


def sum_segments(rows: torch.Tensor, index: Int32s, starts: Int32s, weights: Any) -> torch.Tensor:
    """`embedding_bag` adds a bag's rows in order; `index_add_` on a GPU would not."""
    if not index.size:
        return rows.new_zeros(starts.size - 1, rows.shape[1])
    if weights is not None:  # Apart from the sum, or the two might be fused.
        rows = gather(rows, index) * upload(weights, rows.device)[:, None]
        index = np.arange(index.size, dtype=np.int32)
    positions, offsets = upload(index, rows.device), upload(starts[:-1], rows.device)
    return torch.nn.functional.embedding_bag(positions, rows, offsets, mode="sum")


def join(parts: Any) -> torch.Tensor:
    device = next(part.device for part in parts if isinstance(part, torch.Tensor))
    return torch.cat([upload(part, device) for part in parts])


def on_these_streams(work: Callable[[], T], devices: Iterable[torch.device]) -> Callable[[], T]:
    """For another thread, which would else use the default streams, out of order with ours."""
    streams = [torch.cuda.current_stream(d) for d in set(devices) if d.type == "cuda"]

    def run() -> T:
        with contextlib.ExitStack() as stack:
            for stream in streams:
                stack.enter_context(torch.cuda.stream(stream))
            return work()

    return run
