"""Each fault has a named error, and the step happens nowhere."""

import contextlib
import os
import resource
import sys

import numpy as np
import pytest
from replica_support import following
from spill_support import LIMIT, ROWS, TABLES, fill, spill_files, train

import zch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds the file in /proc")

COLD = {"large": (np.arange(1000, 1400), np.ones((400, 200), np.float32))}


@pytest.fixture
def store(tmp_path):
    with zch.Store(TABLES, world_size=2, max_memory=2 * LIMIT, spill=tmp_path) as store:
        yield fill(store)


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def assert_goes_on_like_one_in_memory(store, plain=None):
    plain = plain or fill(zch.Store(TABLES))
    assert train(store, range(4)) == train(plain, range(4)) and store.digest() == plain.digest()


def test_a_full_disk(store, tmp_path):
    plain, largest = fill(zch.Store(TABLES)), max(f.stat().st_size for f in spill_files(tmp_path))
    with (
        files_limited_to(largest),
        pytest.raises(zch.CheckpointError, match="Free some of that disk"),
    ):
        for ids in np.arange(ROWS, 2 * ROWS).reshape(-1, 400):
            for each in (store, plain):
                each.update({"large": (ids, COLD["large"][1])})
    assert_goes_on_like_one_in_memory(store, plain)


def test_a_disk_that_takes_no_writes_still_serves_lookups(store, tmp_path):
    with files_limited_to(0):
        assert store.lookup({"large": np.arange(500)})["large"][:, 0].tolist() == list(range(500))
        with pytest.raises(
            zch.CheckpointError, match=f"spill file in '{tmp_path}' cannot be written"
        ):
            store.update(COLD)
    assert_goes_on_like_one_in_memory(store)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: bytes(len(data)), "is damaged"),
        (
            lambda data: (
                (np.frombuffer(data, "u4") ^ (np.arange(len(data) // 4) % 128 == 5))
                .astype("u4")
                .tobytes()
            ),
            "is damaged",
        ),
        (lambda data: data[2560:] + data[:2560], "is damaged"),
        (lambda data: b"", "cannot be read: Input/output error"),
    ],
    ids=["zeros", "one bit", "other rows", "cut"],
)
def test_a_damaged_file(store, tmp_path, damage, message):
    file = spill_files(tmp_path)[-1]
    file.write_bytes(damage(sound := file.read_bytes()))
    calls = [
        lambda: store.lookup({"large": COLD["large"][0]}),
        lambda: store.update(COLD),
        lambda: store.save(tmp_path / "saved"),
        store.digest,
    ]
    for call in calls:
        with pytest.raises(zch.CheckpointError, match=message):
            call()
    assert not (tmp_path / "saved" / "manifest.json").exists()
    with file.open("r+b") as opened:
        opened.write(sound)
    assert_goes_on_like_one_in_memory(store)


def test_a_limit_too_small_for_one_batch(store):
    with pytest.raises(zch.OutOfMemory, match=r"bytes of one batch's rows. Raise it"):
        store.update({"large": (np.arange(3000), np.ones((3000, 200), np.float32))})
    assert store.lookup({"large": np.arange(ROWS)})["large"][:, 0].tolist() == list(range(ROWS))
    assert_goes_on_like_one_in_memory(store)


def test_a_limit_too_small_for_the_index(store, tmp_path):
    store.save(tmp_path / "saved")
    with pytest.raises(zch.OutOfMemory, match=r"loading the checkpoint .* the index must fit"):
        zch.Store.load(
            tmp_path / "saved", world_size=1, max_memory="200kB", spill=tmp_path / "other"
        )
    assert not spill_files(tmp_path / "other")


def test_a_limit_without_spill_refuses_the_step():
    store = zch.Store(TABLES, max_memory="2MB")
    with pytest.raises(zch.OutOfMemory, match=r"of the 2,000,000 .* max_memory"):
        fill(store)
    assert store.stats()["large"].rows == 200 * store.step > 0


def test_the_files_are_private_and_gone_after_close(store, tmp_path):
    assert not list(tmp_path.iterdir())
    assert [file.stat().st_mode & 0o777 for file in spill_files(tmp_path)] == [0o600] * 2
    with spill_files(tmp_path)[0].open("rb") as as_in_a_child:
        store.close()
        assert not as_in_a_child.read(1)
    assert not spill_files(tmp_path)


def test_a_replica_with_a_full_disk_serves_the_save_before(tmp_path):
    plain = fill(zch.Store(TABLES))
    plain.save(tmp_path / "saved")
    replica, (follower,) = following(tmp_path / "saved", 1, max_memory=LIMIT, spill=str(tmp_path))
    before = plain.export("large")[1]
    plain.update({"large": (np.arange(ROWS - 9, 2 * ROWS), np.ones((ROWS + 9, 200), np.float32))})
    plain.save(tmp_path / "saved", delta=True)
    with files_limited_to(spill_files(tmp_path)[0].stat().st_size):
        assert not follower.poll() and replica.export("large")[1].equal(before)
    assert follower.load() and replica.export("large")[1].equal(plain.export("large")[1])


def test_restores_do_not_fill_the_disk(store, tmp_path):
    store.save(tmp_path / "saved")
    sizes = []
    for _ in range(4):
        store.restore(tmp_path / "saved")
        sizes.append(sum(file.stat().st_size for file in spill_files(tmp_path)))
    assert sizes[-1] < 1.1 * sizes[1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_cannot_touch_the_rows(store):
    if (child := os.fork()) == 0:
        try:
            store.update(COLD)
        except zch.CheckpointError as error:
            store.close()
            os._exit("not to a fork" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_goes_on_like_one_in_memory(store)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"spill": "."}, "spill needs a limit"),
        ({"max_memory": "much"}, "max_memory: 'much' is no size"),
        ({"max_memory": 0}, "max_memory: 0 is no size"),
        ({"max_memory": 10**9, "spill": "host"}, "a CPU's to a directory"),
        ({"max_memory": 10**9, "spill": True}, "must be a local directory"),
        ({"max_memory": 10**9, "spill": "s3://bucket/x"}, "must be a local directory"),
        ({"max_memory": 10**9, "spill": __file__}, "cannot spill to .*File exists"),
        ({"max_memory": 10**9, "spill": ".", "backend": "torch"}, "only the native backend"),
    ],
)
def test_bad_arguments(where, message):
    with pytest.raises(zch.InvalidInput, match=message):
        zch.Store(TABLES, **where)
