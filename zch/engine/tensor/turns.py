"""Runs an engine's tensor work in turn, untouched by the caller's modes and streams."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator

import torch

from zch.errors import OutOfMemory

_FULL_HOST = re.compile("can't allocate memory|CUDA error: out of memory")


class DeviceFull(OutOfMemory, MemoryError, torch.OutOfMemoryError):
    """An engine handles it like any MemoryError, and a model's caller like torch's own."""


class Turns:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.RLock()  # FBGEMM's module keeps state between its calls.
        self._last: torch.cuda.Event | None = None

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        try:
            with (
                self._lock,
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(self._device.type, enabled=False),
                self._in_stream_order() if self._device.type == "cuda" else _keeping_denormals(),
            ):
                yield
        except DeviceFull:
            raise
        except RuntimeError as error:
            # The allocators of the host's memory, pinned or not, have no error type of their own.
            if isinstance(error, torch.OutOfMemoryError) or _FULL_HOST.search(str(error)):
                remedy = f"Use a smaller batch, or free memory on {self._device}"
                raise DeviceFull(f"{str(error).partition('.')[0]}. {remedy}") from None
            raise

    @contextlib.contextmanager
    def _in_stream_order(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if self._last is not None:
                stream.wait_event(self._last)
            try:
                yield
            finally:
                self._last = stream.record_event()


@contextlib.contextmanager
def _keeping_denormals() -> Iterator[None]:
    flushed = float(sys.float_info.min) / 2 == 0  # torch has a setter for the mode, but no getter.
    try:
        if flushed:
            torch.set_flush_denormal(False)
        yield
    finally:
        if flushed:
            torch.set_flush_denormal(True)
