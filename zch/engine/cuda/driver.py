"""Loads compiled kernels onto one GPU and launches them, through cuda-bindings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zch import optional
from zch.core.native import AllocationFailed
from zch.engine.cuda import compiler
from zch.errors import InvalidInput, OutOfMemory, ZchError

_UPGRADE = "upgrade the driver (CUDA 13 needs 580 or newer), or install a torch for its CUDA"
_PORTABLE_AND_MAPPED = 3


class Module:
    """It works in the GPU's primary context, which is torch's."""

    def __init__(self, ordinal: int, architecture: int) -> None:
        self._driver = driver = _driver()
        _check_version(driver)
        cubin = compiler.cubin_for(architecture)
        self._call("cuInit", 0)
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", ordinal))
        try:
            self._module = self._call_in_context("cuModuleLoadData", cubin)
        except OutOfMemory:
            raise
        except ZchError as error:
            raise InvalidInput(f"{error}; {_UPGRADE}") from None
        self._kernels: dict[str, Any] = {}

    def launch(
        self, name: str, blocks: int, threads: int, stream: int, parameters: Sequence[list[int]]
    ) -> None:
        """Each parameter is given as its 64-bit words."""
        if name not in self._kernels:
            found = self._call_in_context("cuModuleGetFunction", self._module, name.encode())
            self._kernels[name] = found
        words = np.array([word for parameter in parameters for word in parameter], np.int64)
        starts = np.cumsum([0, *map(len, parameters)], dtype=np.int64)
        addresses = words.ctypes.data + 8 * starts[:-1]
        shape = blocks, 1, 1, threads, 1, 1
        self._call_in_context(
            "cuLaunchKernel", self._kernels[name], *shape, 0, stream, addresses.ctypes.data, 0
        )

    def allocate_pinned(self, size: int) -> int:
        """The address is the same on the host and in kernels. torch would round up the size."""
        try:
            return int(self._call_in_context("cuMemHostAlloc", size, _PORTABLE_AND_MAPPED))
        except OutOfMemory:
            raise AllocationFailed(
                f"the host cannot pin {size:,} more bytes for rows; give the tables a capacity, or "
                "spread them over more machines"
            ) from None

    def free_pinned(self, address: int) -> None:
        self._call_in_context("cuMemFreeHost", address)

    def _call_in_context(self, function: str, *arguments: Any) -> Any:
        """A new thread has no context until torch first needs one there."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            return self._call(function, *arguments)
        finally:
            self._driver.cuCtxPopCurrent()

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemory("the GPU has no room for zch's kernels; free some of its memory")
        if status:
            raise ZchError(f"the CUDA driver's {function} failed with {status.name}")
        return results[0] if results else None


def _driver() -> Any:
    return optional.require("cuda.bindings.driver", "launching zch's kernels", compiler.INSTALL)


def _check_version(driver: Any) -> None:
    """Any driver runs the cubins of its own major version, and of older ones."""
    try:
        _, version = driver.cuDriverGetVersion()
    except Exception as error:  # Each release of the bindings has its own kind.
        raise InvalidInput(
            f"the CUDA driver does not load ({optional.causes(error)}); install it, or start the "
            "container with --gpus"
        ) from error
    if (major := compiler.nvrtc_version()[0]) > version // 1000:
        raise InvalidInput(
            f"the driver is for CUDA {version // 1000}.{version % 1000 // 10}, too old for the "
            f"kernels that NVRTC {major} builds; {_UPGRADE}"
        )
