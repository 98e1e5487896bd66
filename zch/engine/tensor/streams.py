"""A lookup on another thread, in order with the CUDA streams of whoever starts and uses it."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class StreamFuture(Future[T], Generic[T]):
    """Its work runs on the streams that are current now. `result` may be called on others."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        super().__init__()
        self._streams = [torch.cuda.current_stream(d) for d in set(devices) if d.type == "cuda"]
        self._events: list[torch.cuda.Event] = []
        self._tensors: list[torch.Tensor] = []

    def run(self, work: Callable[[], T], tensors_in: Callable[[T], Iterable[torch.Tensor]]) -> T:
        """On the new thread, whose streams end with it. So it never asks about GPU 0's."""
        for stream in self._streams:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        result = work()
        self._events = [stream.record_event() for stream in self._streams]
        self._tensors = [t for t in tensors_in(result) if t.is_cuda] if self._streams else []
        return result

    def result(self, timeout: float | None = None) -> T:
        result = super().result(timeout)
        for stream, event in zip(self._streams, self._events, strict=True):
            if (current := torch.cuda.current_stream(stream.device)) != stream:
                current.wait_event(event)
                # Or the allocator could hand their memory out again while this stream reads it.
                for tensor in (t for t in self._tensors if t.device == stream.device):
                    tensor.record_stream(current)
        return result
