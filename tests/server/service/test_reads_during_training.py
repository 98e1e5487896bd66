"""One read sees one step, and readers do not disturb the writer."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import PATIENCE
from service_helpers import IDS, count_up, tallies

import zch
from zch.shard.interface import Version
from zch.transport.grpc import codec, lookup_codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.batch_calls import BatchCalls
from zch.transport.grpc.remote import RemoteShard


def exported(reader, path):
    return reader.export("tally")[1].unique().tolist()


def saved(reader, path):
    reader.save(path)
    loaded = zch.Store.load(path)
    assert tallies(loaded) == [loaded.step]
    return tallies(loaded)


@pytest.mark.parametrize("read", [lambda reader, path: tallies(reader), exported, saved])
def test_a_read_sees_one_step(read, store, reader, tmp_path):
    done = threading.Event()

    def keep_training():
        while not done.is_set():
            count_up(store)

    count_up(store)
    seen = []
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(keep_training)
        try:
            while len(set(seen)) < 10 and not training.done():
                (tally,) = read(reader, tmp_path / "ckpt")
                seen.append(tally)
        finally:
            done.set()
        training.result()
    assert seen == sorted(seen)


def test_a_stream_keeps_its_step_and_holds_up_no_commit(store, raw):
    # More than gRPC buffers, so that the stream stays open until it is read.
    ids = raw.owned(0, range(18_000))
    store.assign("wide", ids, torch.ones(len(ids), 2049))
    raw.version = raw.describe()[0].version
    dump = pb.DumpRequest(header=raw.header(0))
    raw.claim()
    step = raw.next_step(IDS)
    raw.prepare(step)
    stream = raw.stubs[0].Dump(dump, timeout=PATIENCE)
    try:
        assert next(stream).head.version.step == 1
        raw.commit(step)
        assert raw.call(0, "Dump", dump)[0].head.version.step == 2
        usages = [codec.get_chunk(reply.chunk).usage for reply in stream]
        assert [step for usage in usages for step in usage[:, 1]] == [1] * len(ids)
    finally:
        stream.cancel()


def test_a_lookup_survives_a_restore_on_another_thread(store, tmp_path, monkeypatch):
    count_up(store)
    store.save(tmp_path / "ckpt")
    count_up(store)
    real, pending = BatchCalls.lookup, [tmp_path / "ckpt"]

    def overtaken(*arguments, **options):
        if pending:
            store.restore(pending.pop())
        return real(*arguments, **options)

    monkeypatch.setattr(BatchCalls, "lookup", overtaken)
    assert store.lookup({"tally": [0]})["tally"].tolist() == [[1, 1]]


def test_the_tables_never_vanish_during_a_restore(store, tmp_path, monkeypatch):
    store.save(tmp_path / "ckpt")
    real, seen = RemoteShard.describe, set()
    monkeypatch.setattr(RemoteShard, "describe", lambda s: seen.add(len(store.tables)) or real(s))
    store.restore(tmp_path / "ckpt")
    assert seen == {len(store.tables)}


def test_a_lookup_cannot_take_the_writer_back_a_step(store, monkeypatch):
    count_up(store)
    real, step = lookup_codec.decode_reply, threading.Thread(target=count_up, args=[store])

    class Preempted(Version):
        """Lets another thread take a step just as the lookup compares versions."""

        def __ne__(self, other):
            return True

        def __gt__(self, other):
            if step.ident is None:
                step.start()
                step.join(0.5)  # It cannot finish if the comparison is under a lock.
            return super().__gt__(other)

    def lookup(*arguments):
        reply = real(*arguments)
        return type(reply)(Preempted(*reply.version), reply.found)

    monkeypatch.setattr(lookup_codec, "decode_reply", lookup)
    store.lookup({"tally": [0]})
    step.join()
    assert store.step == 2


def test_a_read_that_training_keeps_overtaking_asks_all_workers_again(store, reader, monkeypatch):
    """To ask only those that are behind would never end, as each then is ahead."""
    real, asked = BatchCalls.lookup, []

    def overtaken(calls, question, place, alone):
        if len(asked) < 7:
            count_up(store)
        asked.append(question.again)
        reply = real(calls, question, place, alone).result()
        if len(asked) >= 7 and question.header.buckets.stop == 768:
            count_up(store)
        return types.SimpleNamespace(result=lambda: reply)

    monkeypatch.setattr(BatchCalls, "lookup", overtaken)
    assert len(tallies(reader)) == 1
    assert asked[:4] == [False, False, False, True] and len(asked) == 10
