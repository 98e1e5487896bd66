"""Whenever a save or reshard is stopped, the old checkpoint or the new one is there, whole.

Once it has returned, it is the new one. The next save leaves no file of the stopped one.
"""

import contextlib
import functools
import random
import types
from pathlib import Path
from unittest import mock

import pytest
from checkpoint_support import train
from faulty_files import FaultyFiles
from power_loss_support import failures, kills_during, mounted, noting

import zch
from zch.checkpoint import commit, draft
from zch.checkpoint.manifest import MANIFEST, read_manifest
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.reshard import reshard
from zch.checkpoint.storage import Mode

PATH, SOURCE = Path("/zch-test/new/run"), Path("/zch-source")
# A user's file, under a name that could be ours.
FOREIGN = PATH / "shard-000-of-002-0123456789abcdef.safetensors"
TABLE = zch.Table("user", 2, optimizer=zch.optim.Adam(), min_count=2)


@functools.cache
def history():
    """A store at step 3, and a disk on which SOURCE and PATH hold its steps 1 and 2."""
    store = train(zch.Store([TABLE], world_size=2), 1, 100)
    with mounted(FaultyFiles()) as files:
        store.save(SOURCE, extra="source")
        no_checkpoint = files.after_kill()
        store.save(PATH, extra="base")
        train(store, 1, 100).save(PATH, extra="old", delta=True)
        with contextlib.closing(files.open(FOREIGN, Mode.CREATE)) as foreign:
            foreign.sync()
        files.sync_directory(PATH)
    return train(store, 1, 100), no_checkpoint, files


def save(**options):
    history()[0].save(PATH, **options)


def save_beside_a_reader():
    """The list of what the reader keeps must outlive the power loss too."""
    with open_checkpoint(PATH):
        save(extra="new")


# Whether PATH holds a checkpoint at first, and what is done to it.
JOBS = {
    "first save": (False, lambda: save(extra="new")),
    "overwriting save": (True, save),
    "save beside a reader": (True, save_beside_a_reader),
    "delta": (True, lambda: save(delta=True)),
    "delta with extra": (True, lambda: save(extra="new", delta=True)),
    "reshard in place": (True, lambda: reshard(PATH, 3)),
    "reshard to a new directory": (False, lambda: reshard(SOURCE, 1, PATH)),
}


def found_in(files):
    with mounted(files):
        if not files.exists(PATH / MANIFEST):
            with pytest.raises(zch.CheckpointError, match=r"no directory|is no checkpoint"):
                zch.Store.load(PATH)
            return None
        with zch.Store.load(PATH) as store:
            return store.world_size, store.digest(), zch.load_extra(PATH)


class Job:
    def __init__(self, name):
        self.overwrites, self._run = JOBS[name]
        self.disk = history()[2 if self.overwrites else 1].after_kill()
        self.old, self.new = found_in(self.disk), found_in(self(self.disk.after_kill()))
        assert self.old != self.new
        self._random, self._found = random.Random(name), {}

    def __call__(self, files):
        # The same names on the same disk, so that an outcome that repeats is checked only once.
        names = random.Random(str(sorted(files.contents)))
        tokens = types.SimpleNamespace(token_hex=lambda size: names.randbytes(size).hex())
        with mounted(files), mock.patch.object(draft, "secrets", tokens):
            self._run()
        return files

    def outcomes(self, files):
        """What power losses may leave in PATH. It checks that the next save tidies each."""
        return {self._checked(disk) for disk in files.after_power_losses(self._random)}

    def _checked(self, disk):
        if (image := disk.image()) not in self._found:
            self.check_tidied(disk)
            # After the tidying, which must do the checkpoint no harm. Few outcomes differ by then.
            if (tidied := disk.image()) not in self._found:
                self._found[tidied] = found_in(disk)
            self._found[image] = self._found[tidied]
        return self._found[image]

    def check_tidied(self, files):
        tidy(files)
        names = {FOREIGN.name} if self.overwrites else set()
        if files.exists(PATH / MANIFEST):
            names |= {MANIFEST, *read_manifest(PATH, files).file_names}
        assert set(files.names(PATH)) == names


def tidy(files):
    """What every writer does first and last."""
    with commit.drafting(PATH, files):
        pass


@pytest.fixture(params=JOBS)
def job(request):
    return Job(request.param)


def test_a_power_loss_at_any_point(job):
    seen = set()
    for point, files, _ in kills_during(job, job.disk):
        with noting(point):
            seen |= (found := job.outcomes(files))
            assert found <= {job.old, job.new}
    assert (found, seen) == ({job.new}, {job.old, job.new})


@pytest.mark.parametrize("name", ["first save", "overwriting save"])
def test_a_kill_at_any_point_and_a_power_loss_in_the_next_save(name):
    """The next save cannot see which of the killed one's changes are not yet on the disk."""
    job = Job(name)
    for point, killed, _ in kills_during(job, job.disk.after_kill()):
        tidying = kills_during(tidy, killed.after_kill())
        for later, files, _ in tidying:
            with noting(f"a kill {point}, and a power loss in the next save {later}"):
                assert job.outcomes(files) <= {job.old, job.new}
        with noting(f"a kill {point}, and a power loss after the next save"):
            assert job.outcomes(job(killed)) == {job.new}


@pytest.mark.parametrize("for_good", [False, True])
def test_each_call_fails_in_turn(job, for_good):
    for files, failed in failures(job.disk, for_good):
        with noting(failed):
            try:
                job(files)
                allowed = {job.new}
            except zch.CheckpointError as error:
                assert "Input/output error" in str(error)
                allowed = {job.old, job.new}
            files.heal()
            assert job.outcomes(files) <= allowed
            job.check_tidied(files)  # This also shows that no lock was left held.


@pytest.mark.parametrize("for_good", [False, True])
def test_each_call_of_a_load_or_restore_fails_in_turn(for_good):
    disk = history()[2]
    _, saved, extra = found_in(disk)
    for files, failed in failures(disk, for_good):
        store = train(zch.Store([TABLE]), 1, 10)
        expected = store.digest()
        with noting(failed), mounted(files), store:
            try:
                store.restore(PATH)
                expected = saved
                assert zch.load_extra(PATH) == extra
            except zch.CheckpointError as error:
                assert str(PATH) in str(error) and "Input/output error" in str(error)
            assert store.digest() == expected
            files.heal()
            assert files.image() == disk.image() and not files.has_readers(PATH)
