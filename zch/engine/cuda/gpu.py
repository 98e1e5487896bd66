"""One GPU with our kernels on it. They run on torch's current stream, in torch's memory."""

import secrets
import struct
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from zch.core.native import Int32s, Int64s
from zch.engine.cuda import structs
from zch.engine.cuda.driver import Module
from zch.engine.tensor.copies import upload
from zch.engine.tensor.turns import Turns


class Pinned:
    """Host memory that kernels can reach. It is freed with this, once the GPU is done."""

    def __init__(self, module: Module, device: torch.device, size: int) -> None:
        self.address = module.allocate_pinned(size)
        weakref.finalize(self, _free_pinned, module, device, self.address).atexit = False


def _free_pinned(module: Module, device: torch.device, address: int) -> None:
    torch.cuda.synchronize(device)
    module.free_pinned(address)


class Gpu:
    """All work on it is done within a `turn`, which puts it in order whatever its stream."""

    def __init__(self, device: torch.device) -> None:
        major, minor = torch.cuda.get_device_capability(device)
        self.device, self.name = device, f"{device} ({torch.cuda.get_device_name(device)})"
        self.secret = secrets.randbits(63)  # For the positions in hash tables.
        self.turn = Turns(device).take
        self._module = Module(device.index, 10 * major + minor)

    def empty(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def pinned(self, size: int) -> Pinned:
        return Pinned(self._module, self.device, size)

    def full(self, size: int, value: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.full((size,), value, dtype=dtype, device=self.device)

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """An array of structs goes as its bytes."""
        return upload(array.view(np.uint8) if array.dtype.names else array, self.device)

    def upload_layout(self, sizes: Int64s, dims: Int32s) -> structs.Layout:
        """`dims` go by table, and `sizes` by shard and then by table."""
        tables = np.arange(sizes.size) % max(1, dims.size)
        segments = structs.lines(
            structs.SEGMENT,
            sizes.size,
            first_row=structs.firsts(sizes),
            first_float=structs.firsts(sizes * dims[tables]),
            dim=dims[tables],
            table=tables,
        )
        return structs.Layout(self.upload(segments), sizes.size, int(sizes.sum()))

    def run(self, kernel: str, threads: int, *arguments: Any) -> None:
        self._launch(kernel, -(-threads // structs.BLOCK), structs.BLOCK, arguments)

    def run_warps(self, kernel: str, warps: int, *arguments: Any) -> None:
        """Each warp is a block."""
        self._launch(kernel, warps, structs.WARP, arguments)

    def run_teams(
        self, kernel: str, rows: int, floats: int, *arguments: Any, blocks_before: int = 0
    ) -> None:
        """A team per row, sized for their mean width. That size is the kernel's last parameter."""
        quads = -(-floats // (4 * max(1, rows)))
        size = min(structs.WARP, max(4, 1 << (quads - 1).bit_length()))
        self.run(kernel, blocks_before * structs.BLOCK + rows * size, *arguments, size)

    def keep(self, tensors: Iterable[torch.Tensor]) -> None:
        """Or once they are freed, another stream could get their memory while this one reads it."""
        stream = torch.cuda.current_stream(self.device)
        for tensor in tensors:
            tensor.record_stream(stream)

    def release(self, *containers: Collection[Any]) -> None:
        """For a finalizer, which holds their tensors until it returns: another stream may be
        reading them still."""
        if any(containers):
            torch.cuda.synchronize(self.device)

    def _launch(self, kernel: str, blocks: int, threads: int, arguments: Iterable[Any]) -> None:
        if blocks:
            stream = torch.cuda.current_stream(self.device)
            parameters = [_words(argument, stream) for argument in arguments]
            self._module.launch(kernel, blocks, threads, stream.cuda_stream, parameters)


def _words(argument: Any, stream: torch.cuda.Stream) -> list[int]:
    if isinstance(argument, torch.Tensor):
        argument.record_stream(stream)  # As in `keep`.
        return [argument.data_ptr()]
    if isinstance(argument, tuple):
        return [word for field in argument for word in _words(field, stream)]
    if isinstance(argument, float):
        return list(struct.unpack("q", struct.pack("d", argument)))
    return [0 if argument is None else argument]
