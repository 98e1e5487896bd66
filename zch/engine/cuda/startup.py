"""Puts our kernels on a GPU at its first use, and checks them there."""

import functools
import os

import torch

from zch import optional
from zch.engine.cuda import known_answers
from zch.engine.cuda.gpu import Gpu
from zch.errors import InvalidInput, OutOfMemory, ZchError, warn


@functools.cache
def checked_gpu(device: torch.device) -> Gpu:
    """Raises InvalidInput, with the remedy, if the kernels cannot run there with the CPU's bits."""
    return _checked(Gpu(device), spills=False)


@functools.cache
def gpu_that_spills(device: torch.device) -> Gpu:
    """The same, with rows in the host's memory. No other store depends on that."""
    return _checked(checked_gpu(device), spills=True)


def _checked(gpu: Gpu, spills: bool) -> Gpu:
    try:
        difference = known_answers.first_difference(gpu, spills)
    except OutOfMemory:
        raise
    except (ZchError, RuntimeError) as error:
        difference = f"they failed with {optional.causes(error)}"
    if difference is not None:
        raise InvalidInput(
            f"zch's kernels do not give the CPU's results on {gpu.name}: {difference}. Try another "
            "driver or GPU, or use another backend and set ZCH_CUDA_KERNELS=0"
        )
    return gpu


@functools.cache
def usable_gpu(device: torch.device) -> Gpu | None:
    """For work that the host can do as well, with the same bits."""
    if device.type != "cuda" or os.environ.get("ZCH_CUDA_KERNELS", "").strip() == "0":
        return None
    try:
        return checked_gpu(device)
    except InvalidInput as error:
        warn(f"IDs on {device} are looked up and pooled on the host, which is slower: {error}")
        return None
