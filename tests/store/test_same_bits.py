"""The same calls give the same bits, however they are carried out."""

import os
import subprocess
import sys

import numpy as np
import pytest
import same_bits_run
import torch
from same_bits_run import TABLES, batches, fingerprint, train

import zch
from zch.checkpoint.reshard import reshard
from zch.core import native
from zch.core.native import core


@pytest.fixture(scope="module")
def small():
    steps = batches(range(4), 60)
    return steps, fingerprint(steps)


@pytest.fixture(scope="module")
def large():
    """Large enough that the kernels split their work among threads."""
    steps = batches(range(3), 30_000)
    return steps, fingerprint(steps)


@pytest.fixture
def settings():
    native.configure()
    level, threads = core.simd_name(), core.thread_count()
    yield
    core.set_simd(level)
    core.set_thread_count(threads)
    torch.set_flush_denormal(False)


@pytest.mark.parametrize("world_size", [size for size in range(1, 769) if 768 % size == 0])
def test_every_world_size(small, world_size):
    steps, expected = small
    assert fingerprint(steps, world_size) == expected


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("level", core.simd_names())
def test_every_simd_level_and_thread_count(large, settings, level, threads):
    steps, expected = large
    core.set_simd(level)
    core.set_thread_count(threads)
    assert fingerprint(steps) == expected


@pytest.mark.parametrize("threads", [1, 3])
def test_flushing_denormals_changes_nothing(large, settings, threads):
    steps, expected = large
    core.set_thread_count(threads)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    assert fingerprint(steps) == expected
    assert np.float32(1e-30) * np.float32(1e-10) == 0, "the caller's mode was not restored"


@pytest.mark.parametrize("convert", [np.array, torch.from_numpy, np.ndarray.tolist])
def test_doubles_round_alike_when_denormals_are_flushed(settings, convert):
    doubles = np.array([[1e-40, -3e-45, 2.0**-150, 3 * 2.0**-150, 1.17549434e-38, -1e-60, 0, 0.1]])
    expected, store = doubles.astype(np.float32).tobytes(), zch.Store([zch.Table("t", 8)])
    torch.set_flush_denormal(True)
    store.assign("t", [1], convert(doubles))
    assert store.export("t")[1].numpy().tobytes() == expected


@pytest.mark.parametrize("sizes", [(1, 16, 3), (12, 2, 48)])
def test_a_resharded_run_equals_an_unbroken_one(small, sizes, tmp_path):
    steps, expected = small
    store = zch.Store(TABLES, world_size=sizes[0], seed=3)
    seen = train(store, steps[:2])
    for size, step in zip(sizes[1:], steps[2:], strict=True):
        store.save(tmp_path)
        reshard(tmp_path, size)
        store = zch.Store.load(tmp_path)
        assert store.world_size == size
        seen += train(store, [step])
    assert [*seen, store.digest()] == expected


def python(*arguments, **variables):
    command, env = [sys.executable, *arguments], {**os.environ, **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_another_process_with_settings_from_the_environment():
    done = python(same_bits_run.__file__, ZCH_SIMD="Portable", ZCH_THREADS="3")
    expected = ["portable", "3", *fingerprint(batches(range(3), 300))]
    assert done.stdout.split() == expected, done.stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [("ZCH_SIMD", "mmx"), ("ZCH_THREADS", "0"), ("ZCH_THREADS", "-2"), ("ZCH_THREADS", "many")],
)
def test_a_bad_setting_is_named(name, value):
    done = python("-c", "import zch.core.native; zch.core.native.configure()", **{name: value})
    message = done.stderr.splitlines()[-1]
    assert f"InvalidInput: {name}" in message
    assert value in message
