"""Sizes on the command line, and a worker's default share of its machine."""

import click
import pytest
from zch_server import resources

from zch.cli.common import ByteSize
from zch.engine import placement as devices


@pytest.mark.parametrize(
    ("text", "size"),
    [("123", 123), ("8GiB", 2**33), ("500MB", 5 * 10**8), ("1.5 kib", 1536), ("2Gi", 2**31)],
)
def test_sizes(text, size):
    assert ByteSize().convert(text, None, None) == size


@pytest.mark.parametrize("text", ["", "0", "-1", "lots", "8GiBs", "1e9", "nan", "9999999999TiB"])
def test_bad_sizes(text):
    with pytest.raises(click.BadParameter, match="8GiB"):
        ByteSize().convert(text, None, None)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 4096}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 4096, "memory.max": 8192}),
        ("5:cpu:/x\n4:memory:/host/name", {"memory/memory.limit_in_bytes": 4096}),
    ],
)
def test_cgroup_limits(tmp_path, groups, files):
    physical = resources.host_memory(tmp_path)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert resources.host_memory(tmp_path) == 4096 < physical


def test_workers_share_their_device(monkeypatch):
    monkeypatch.setattr(devices, "cuda_count", lambda: 2)
    monkeypatch.setattr(devices, "cuda_memory", lambda device: 1000)
    monkeypatch.setattr(resources, "host_memory", lambda: 1000)
    spread = [resources.place("cuda", rank, 3, spread=True) for rank in range(3)]
    assert spread == [("cuda:0", 2), ("cuda:1", 1), ("cuda:0", 2)]
    assert resources.place("cuda", 1, 2, spread=False) == ("cuda:1", 1)
    assert resources.place("cuda:1", 0, 4, spread=True) == ("cuda:1", 4)
    assert resources.default_max_memory("cuda:0", 2) == 400
    assert resources.default_max_memory("cpu", 4) == 175
