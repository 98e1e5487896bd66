"""Journals of each format open in every release. Never write the fixtures anew."""

import shutil
from pathlib import Path

import pytest
from churn import store_over
from journal_support import entries_of, journalled
from zch_server.replay import events_of

from zch.core.digest import digest_chunks, store_digest
from zch.shard.events import Received
from zch.shard.interface import Version

FIXTURE = Path(__file__).parent / "fixtures" / "v1"
# The old worker of a resize, which was restored and had two trainers; and the new one.
EXPECTED = {
    "old": (
        Version(epoch=5, attempt=2, step=6),
        ("127.0.0.1:40327",),
        "060ed82656d3b882e1d63a6cb6e9774f697a374a27af016f5701ea70df67c6c4",
    ),
    "new": (
        Version(epoch=6, attempt=3, step=7),
        None,
        "0aa8c4734c45b414681753748d8735bba9a4ce0094bd0664bb7a6ca69cd6e08e",
    ),
}
V2 = (13, "7cb1feda71a3d826ed9dbfcbbbbdef752ca357463c33e9cbe9bf9610dc7e0cb7")


def test_the_fixture_has_every_kind_of_entry():
    kinds = {kind for path in FIXTURE.glob("*/*/*") for kind, _ in entries_of(path)}
    assert kinds >= {"log", "snapshot", "end", "standing", "declared", "prepared", "committed"}
    assert kinds >= {"aborted", "expected", "received", "completed", "met"}


@pytest.mark.parametrize("name", EXPECTED)
def test_it_gives_the_same_store(name, tmp_path):
    version, moved_to, digest = EXPECTED[name]
    with journalled(shutil.copytree(FIXTURE / name, tmp_path / name)) as shard:
        info = shard.describe()
        assert (info.version, info.moved and info.moved.addresses) == (version, moved_to)
        # A worker that has moved answers no header, so this goes beneath the protocol.
        chunks = [event.chunk for event in events_of(shard.machine) if isinstance(event, Received)]
    parts = digest_chunks(chunks, info.state, shard.buckets)
    assert store_digest(info.state, [b"".join(parts)]) == digest


def test_a_log_that_was_written_over_an_old_one(tmp_path):
    """As a kill left it: with an end mark, and the old log's entries behind that."""
    with journalled(shutil.copytree(FIXTURE.with_name("v2"), tmp_path / "v2")) as shard:
        store = store_over([shard])
        assert (store.step, store.digest()) == V2
