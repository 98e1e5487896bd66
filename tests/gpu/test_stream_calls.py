"""Which CUDA calls a prefetch makes, in which order. Stand-ins note them, so it needs no GPU."""

import threading
from types import SimpleNamespace

import pytest
import torch

from zch.engine.tensor.streams import StreamFuture

GPU = torch.device("cuda:3")


@pytest.mark.parametrize("used_on", ["side", "main"])
def test_a_prefetch_keeps_to_its_gpu_and_in_order_with_its_user(used_on, monkeypatch):
    calls = []
    streams = {
        name: SimpleNamespace(
            name=name,
            device=GPU,
            record_event=lambda name=name: calls.append(f"event on {name}") or f"{name}'s event",
            wait_event=lambda event, name=name: calls.append(f"{name} waits for {event}"),
        )
        for name in ("side", "main")
    }
    current = {GPU: streams["side"]}
    # Any other call fails. `torch.cuda.stream()` would ask a new thread's GPU, which is GPU 0.
    cuda = SimpleNamespace(
        current_stream=current.__getitem__,
        set_device=lambda device: calls.append(f"device {device}"),
        set_stream=lambda stream: calls.append(f"stream {stream.name}"),
    )
    monkeypatch.setattr("zch.engine.tensor.streams.torch", SimpleNamespace(cuda=cuda))
    rows = SimpleNamespace(
        is_cuda=True, device=GPU, record_stream=lambda s: calls.append(f"rows used on {s.name}")
    )

    future = StreamFuture([torch.device("cpu"), GPU, GPU])
    current[GPU] = streams[used_on]

    def work():
        future.set_result(future.run(lambda: calls.append("lookup") or [rows], list))

    threading.Thread(target=work).start()
    assert future.result(60) == [rows]
    handover = ["main waits for side's event", "rows used on main"] if used_on == "main" else []
    assert calls == ["device cuda:3", "stream side", "lookup", "event on side", *handover]
