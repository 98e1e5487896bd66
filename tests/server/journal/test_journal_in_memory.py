"""A journal does everything through `Files`, so it works with no disk."""

import contextlib

import numpy as np
import pytest
from memory_files import MemoryFiles
from zch_server.journal.folder import LOG, SNAPSHOT, Folder
from zch_server.journal.journal import Journal

import zch
from zch.core.records import Chunk
from zch.shard.events import Received


def event(id_):
    return Received(Chunk("t", np.array([id_])))


def opened(directory, files):
    return contextlib.closing(Journal(Folder(directory, 0, 1, True, files), True, None))


def replayed(journal):
    return [int(event.chunk.ids[0]) for event in journal.replay()]


def test_appends_a_torn_end_and_a_sweep(tmp_path):
    directory, files = tmp_path / "nowhere", MemoryFiles()
    with opened(directory, files) as journal:
        assert not journal.exists
        journal.begin([event(0)])
        journal.record(event(1))
        journal.record(event(2))
        with pytest.raises(zch.CheckpointError, match="another worker"):
            Folder(directory, 0, 1, True, files)

    del files.contents[directory / "rank-000-of-001" / "log-0000000001"][-3:]
    with opened(directory, files) as journal:
        assert replayed(journal) == [0, 1]
        journal.record(event(3))
    with opened(directory, files) as journal:
        assert replayed(journal) == [0, 1, 3]

    # What a compaction leaves, if it is killed before its sweep.
    with contextlib.closing(Folder(directory, 0, 1, True, files)) as folder:
        folder.create(LOG, 2, [event(5)])
        folder.create(SNAPSHOT, 2, [event(4)])
    with opened(directory, files) as journal:
        assert replayed(journal) == [4, 5]
    assert sorted(files.names(folder.path)) == ["lock", "log-0000000002", "snapshot-0000000002"]
    assert not directory.exists()
