"""What a save costs the training beside it, and what an object store costs a save."""

import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zch.tools.bench import s3_server
from zch.tools.bench.results import Comparison, Figure, Timing
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import require
from zch.tools.bench.stores import Training
from zch.tools.bench.suite.commands import bytes_in
from zch.tools.bench.timing import race, seconds_of

_BATCHES = 50


def in_background(options: Options) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as path, Training(options) as side:
        store, traffic = side.store, options.traffic[0]
        batches = [side.batch(side.draw(traffic, seed)) for seed in range(_BATCHES)]
        blocking, returning, usual, slowest = [], [], [], []
        for _ in range(options.rounds):
            blocking.append(seconds_of(store.save, path))
            usual += [seconds_of(side.work, batch) for batch in batches]
            digest, futures = store.digest(), []
            returning.append(seconds_of(lambda: futures.append(store.save_async(path))))  # noqa: B023
            beside = [seconds_of(side.work, batches[0])]
            while not futures[0].done():
                beside.append(seconds_of(side.work, batches[len(beside) % _BATCHES]))
            futures[0].result()
            slowest.append(max(beside))
            with store.load(path) as saved:
                require(saved.digest() == digest, "the save is not of the step that it began at")
        size = bytes_in(Path(path))
    save, step = statistics.median(blocking), statistics.median(usual)
    detail = f"a blocking save of {size / 1e6:.0f} MB takes {save:.2f} s"
    share = 100 * statistics.median(returning) / save
    yield Figure("Until save_async returns, of a blocking save's time", share, "%", detail)
    detail = (
        f"a usual step takes {1e3 * step:.1f} ms; the worst round had {max(slowest) / step:.1f}x"
    )
    yield Figure("The slowest step beside it", statistics.median(slowest) / step, "x", detail)


def to_s3(options: Options) -> Iterator[Comparison]:
    with (
        s3_server.running() as (endpoint, system),
        tempfile.TemporaryDirectory() as path,
        Training(options) as side,
    ):
        os.environ |= s3_server.variables(endpoint)
        url, store = f"s3://{s3_server.BUCKET}/saved", side.store
        store.save(path)

        def upload() -> None:
            for file in Path(path).iterdir():
                system.put_file(str(file), f"{s3_server.BUCKET}/uploaded/{file.name}")

        ours, theirs = race(
            options.rounds,
            [
                lambda _: Timing([[seconds_of(store.save, url)]]),
                lambda _: Timing([[seconds_of(upload)]]),
            ],
        )
        with store.load(url) as saved:
            require(saved.digest() == store.digest(), "the checkpoint in S3 differs")
        work = f"A save of {bytes_in(Path(path)) / 1e6:.0f} MB to S3 on loopback"
    yield Comparison(work, "s3fs, uploading the same files", ours, theirs)
