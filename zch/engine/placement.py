"""Chooses where a shard's rows live, and says what to do when that cannot be."""

import functools
import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from zch import checks, optional
from zch.core.native import core
from zch.core.rows import RowCollector
from zch.engine import fbgemm_versions, memory, spill
from zch.engine.engine import Engine
from zch.engine.host import HostEngine
from zch.errors import InvalidInput

if TYPE_CHECKING:
    from zch.engine.cuda.gpu import Gpu

BACKENDS = ("native", "torch", "fbgemm")


@dataclass(frozen=True)
class Placement:
    device: str = "cpu"
    backend: str = "native"  # Or "auto": FBGEMM for the tables that it serves, else torch.
    serve_dtype: str | None = None  # A replica's.
    spill: str | None = None  # A directory; or on a GPU, "host".

    @property
    def is_native_gpu(self) -> bool:
        """Its engines find IDs on their device, so a batch that is there need not leave it."""
        return self.backend == "native" and self.device != "cpu"

    @property
    def spills_to_disk(self) -> bool:
        return self.spill is not None and self.device == "cpu"

    def open_cache(self, max_memory: int | None) -> core.SpillCache | None:
        """For all the engines that one shard will have, as two share its memory in a restore."""
        if self.spill is not None and max_memory is None:
            raise InvalidInput('spill needs a limit above which rows spill; add max_memory="8GiB"')
        if self.spill is None or max_memory is None or not self.spills_to_disk:
            return None
        return spill.open_cache(self.spill, max_memory)

    def new_engine(
        self, buckets: range, max_memory: int | None, cache: core.SpillCache | None = None
    ) -> Engine:
        if self.is_native_gpu:
            from zch.engine.cuda.engine import CudaEngine

            spills = self.spill is not None
            return CudaEngine(_native_gpu(self.device, spills), buckets, max_memory, spills)
        if self.backend == "native":
            return HostEngine(buckets, max_memory, self.serve_dtype, cache)
        from zch.engine.tensor.engine import TensorEngine

        return TensorEngine(buckets, self.device, self.backend, max_memory)

    def new_collector(self, floats: int, from_bfloat16: bool) -> RowCollector:
        """For rows from the wire that go to an engine just as they are."""
        if self.is_native_gpu:
            from zch.engine.cuda.rows import collector_for

            return collector_for(_native_gpu(self.device), floats, from_bfloat16)
        return core.RowCollector(floats, from_bfloat16)

    def estimate_memory(
        self, tables: Sequence[memory.ExpectedTable], buckets: int, step_bytes: int, max_memory: int
    ) -> memory.EngineMemory:
        """Of the engine that `new_engine` would make. It needs neither torch nor the device."""
        if self.is_native_gpu:
            return memory.of_cuda_engine(tables, buckets, step_bytes, self.spill is not None)
        if self.backend == "native":
            return memory.of_host_engine(tables, buckets, self.serve_dtype, self.spill is not None)
        return memory.of_tensor_engine(tables, buckets, step_bytes, max_memory)


def place(device: object, backend: str | None, spill_to: object = None) -> Placement:
    """It never falls back to the CPU."""
    if not (match := re.fullmatch(r"cpu(?::0)?|cuda(?::(\d{1,4}))?", str(device), re.ASCII)):
        raise InvalidInput(f'device must be "cpu", "cuda" or "cuda:N", not {checks.show(device)}')
    checks.one_of("backend", backend, (None, *BACKENDS))
    cuda = match[0].startswith("cuda")
    where = None if spill_to is None else _checked_spill(spill_to, cuda, backend)
    if not cuda and backend in (None, "native"):
        return Placement(spill=where)
    _torch()
    name = _checked_gpu(match[1]) if cuda else "cpu"
    if backend is None:
        backend = "auto" if importlib.util.find_spec("fbgemm_gpu") else "torch"
    if backend == "native":
        _native_gpu(name, spills=where is not None)
    elif backend != "torch":
        _check_fbgemm(cuda)
        _try_fbgemm(name)
    return Placement(name, backend, spill=where)


def _checked_spill(given: object, cuda: bool, backend: str | None) -> str:
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str) or not path or "\0" in path or "://" in path:
        raise InvalidInput(f'spill must be a local directory or "host", not {checks.show(given)}')
    if backend != "native" and (cuda or backend is not None):
        raise InvalidInput('only the native backend spills; give backend "native"')
    if cuda != (given == spill.HOST):
        raise InvalidInput(
            'a GPU\'s rows spill to "host", and a CPU\'s to a directory, such as "/nvme/zch"; '
            f"{checks.show(given)} does not fit the device"
        )
    return path if cuda else os.path.abspath(os.path.expanduser(path))


def cuda_count() -> int:
    """At least 1."""
    torch = _torch()
    if not torch.backends.cuda.is_built():
        raise InvalidInput(
            f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch, "
            'or use device "cpu"'
        )
    if not (count := int(torch.cuda.device_count())):
        raise InvalidInput(
            "no GPU is visible; check the driver, CUDA_VISIBLE_DEVICES and the container's --gpus, "
            'or use device "cpu"'
        )
    return count


def cuda_memory(device: str) -> int:
    """The GPU's total bytes."""
    name = _checked_gpu(device.partition(":")[2] or None)
    return int(_torch().cuda.get_device_properties(name).total_memory)


def _checked_gpu(index: str | None) -> str:
    count = cuda_count()
    if not _torch().cuda.is_available():
        raise InvalidInput(
            f"CUDA {_torch().version.cuda} does not start; upgrade the driver (CUDA 13 needs 580 "
            "or newer), or install a torch whose CUDA the driver supports"
        )
    number = _torch().cuda.current_device() if index is None else index
    if not str(number).isdecimal() or int(number) >= count:
        raise InvalidInput(f"there is no cuda:{number}; use cuda:0 to cuda:{count - 1}")
    return f"cuda:{int(number)}"


def _native_gpu(device: str, spills: bool = False) -> "Gpu":
    from zch.engine.cuda import startup

    check = startup.gpu_that_spills if spills else startup.checked_gpu
    return check(_torch().device(device))


def _torch() -> Any:
    return optional.require(
        "torch",
        "every backend but the native one on a CPU",
        "run pip install torch, or use the CUDA image",
    )


def _check_fbgemm(cuda: bool) -> None:
    if not importlib.util.find_spec("fbgemm_gpu"):
        raise InvalidInput(f"FBGEMM is not installed. {_fbgemm_remedy(cuda)}")
    builds = fbgemm_versions.installed_builds()
    if reason := fbgemm_versions.mismatch(_torch().__version__, builds, cuda):
        raise InvalidInput(f"{reason}. {_fbgemm_remedy(cuda)}")


def _fbgemm_remedy(cuda: bool) -> str:
    builds = fbgemm_versions.installed_builds()
    command = fbgemm_versions.repair_command(_torch().__version__, builds, cuda)
    return f'Run `{command}`, or use backend "torch"'


@functools.cache
def _try_fbgemm(device: str) -> None:
    """A build without kernels for this GPU would otherwise fail in the middle of a commit."""
    try:
        from zch.engine.tensor.engine import take_trial_step

        take_trial_step(device)
    except Exception as error:  # Whatever its libraries raise as they load or launch.
        remedy = _fbgemm_remedy(cuda=False)
        if device != "cpu":
            major, minor = _torch().cuda.get_device_capability(device)
            remedy = (
                f"Install a build of it for CUDA {_torch().version.cuda} and compute capability "
                f'{major}.{minor}, or use backend "torch"'
            )
        raise InvalidInput(
            f"FBGEMM does not run on {device} ({optional.causes(error)}). {remedy}"
        ) from error
