"""Neither many readers nor a slow one holds up a trainer."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from processes import PATIENCE
from raw_client import RawBatchClient, batch_of
from zch_server.scheduler import THREADS, Scheduler

import zch
from zch.core.locks import ReadWriteLock
from zch.transport.grpc import shard_pb2 as pb


def test_a_trainer_overtakes_waiting_readers_and_they_then_take_turns():
    gate, running, most_running = threading.Event(), set(), []

    def read():
        running.add(me := object())
        most_running.append(len(running))
        gate.wait(PATIENCE)
        threading.Event().wait(0.001)
        running.remove(me)

    async def crowd(scheduler):
        readers = asyncio.gather(*(scheduler.for_reader(read, 2**30) for _ in range(64)))
        while len(running) < THREADS:
            await asyncio.sleep(0.001)
        assert await scheduler.for_trainer(lambda: len(most_running), 2**30, writes=True) == THREADS
        gate.set()
        while not readers.done():
            await scheduler.for_trainer(lambda: None, 2**30, writes=True)

    with ThreadPoolExecutor(THREADS) as trainers, ThreadPoolExecutor(THREADS) as readers:
        asyncio.run(crowd(Scheduler(ReadWriteLock(), trainers, readers, may_block=False)))
    assert len(most_running) == 64 and np.median(most_running) == 1


def test_a_stalled_reader_holds_up_no_step_and_still_sees_one(start_workers, closing, tmp_path):
    table = zch.Table("t", 256, optimizer=zch.optim.SGD(lr=1.0), init=zch.init.Zeros())
    ids, saved = torch.arange(2**16), zch.Store([table])  # Far more than gRPC buffers.
    saved.assign("t", ids, torch.ones(len(ids), 256))
    saved.save(tmp_path / "ckpt")
    addresses = start_workers(1, checkpoint=tmp_path / "ckpt").addresses
    store, raw = closing(zch.connect(addresses)), closing(RawBatchClient(addresses))

    request = pb.BatchLookupRequest(header=raw.header(0), batch=batch_of(("t", 256, ids)))
    first = next(pieces := raw.stubs[0].LookupPieces(request, timeout=PATIENCE))
    store.update({"t": (ids, -torch.ones(len(ids), 256))})
    store.remove("t", ids[::2])

    rows = np.frombuffer(b"".join([first.rows, *(piece.rows for piece in pieces)]), "<f4")
    assert (first.version.step, store.step, len(first.found)) == (1, 3, len(ids))
    assert len(first.rows) < rows.nbytes == 2**26 and (rows == 1).all()
