"""A call that is given up leaves no connection behind, and no error in the worker's log."""

import os
import sys

import pytest
import torch
from operation_helpers import worker
from processes import served_address, wait_until

import zch
from zch.transport.grpc import lookup_codec


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_lookups_that_are_interrupted_between_two_pieces(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def descriptors():
        return len(os.listdir(f"/proc/{second.pid}/fd"))

    monkeypatch.setenv("ZCH_SHARED_MEMORY", "0")
    with (
        worker("--world-size=2", "--rank=0") as first,
        worker("--world-size=2", "--rank=1") as second,
    ):
        addresses = [served_address(process) for process in (first, second)]
        before, ids = descriptors(), {"t": torch.arange(20_000)}
        with zch.connect(addresses, [zch.Table("t", 64)]) as store:
            with monkeypatch.context() as patch:
                patch.setattr(lookup_codec, "_floats_in", interrupt)
                for _ in range(12):
                    with pytest.raises(KeyboardInterrupt):
                        store.lookup(ids)
            assert store.lookup(ids)["t"].shape == (20_000, 64)
        # On a busy machine, a connection may close before its call has been read.
        wait_until(lambda: descriptors() <= before + 6)
        first.terminate()
        assert first.communicate()[1] == ""
