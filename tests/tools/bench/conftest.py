import pkgutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from zch.tools.bench import processes


class InThread:
    """`Hosted` without the seconds that a new process takes to import torch."""

    def __init__(self, factory, *args, threads, peer=False):
        self._thread, make = ThreadPoolExecutor(1), pkgutil.resolve_name(factory)
        self._made = self._last = self._thread.submit(make, *args)

    def begin(self, method, *args):
        self._last = self._thread.submit(lambda: getattr(self._made.result(), method)(*args))

    def finish(self):
        return self._last.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._thread.shutdown()
        if not self._made.exception() and hasattr(self._made.result(), "close"):
            self._made.result().close()


@pytest.fixture
def in_one_process(monkeypatch):
    monkeypatch.setattr(processes, "Hosted", InThread)
    # The torch peer turns these checks off for its process.
    checked = torch.sparse.check_sparse_tensor_invariants.is_enabled()
    yield
    torch._C._set_check_sparse_tensor_invariants(checked)
