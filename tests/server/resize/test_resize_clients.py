"""Every kind of client finds the store, and the old workers say where it went."""

import contextlib

import pytest
import torch
from churn import IDS, SEED, TABLES, embedded, rows_of, train, undisturbed
from gateway_support import answer_of
from resize_support import command, kill

import zch
from zch.client.session import Session
from zch.serving.gateway.upstream import Upstream
from zch.transport.grpc import gateway_pb2 as pb
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.transport import GrpcTransport

READ_TOKEN = "the-reader-token-0123456789"


def test_readers_the_gateway_and_new_clients_follow(start_workers, monkeypatch, tmp_path):
    monkeypatch.setenv("ZCH_TOKEN", "the-writer-token-0123456789")
    monkeypatch.setenv("ZCH_READ_TOKEN", READ_TOKEN)
    old, new = start_workers(2), start_workers(1)
    request = pb.GatewayLookupRequest(features=[{"table": "adam", "ids": IDS.tolist()}])
    credentials = Credentials.load(READ_TOKEN)
    with (
        train(zch.connect(old.addresses, TABLES, seed=SEED), 4) as trainer,
        zch.connect(old.addresses) as reader,
        zch.connect(old.addresses, token=READ_TOKEN) as guest,
        contextlib.closing(Upstream(",".join(old.addresses), 5, credentials)) as gateway,
        contextlib.closing(GrpcTransport(old.addresses, 30)) as stranger,
    ):
        assert answer_of(gateway, request).step == 4
        Session(stranger).open({}, None)
        with monkeypatch.context() as patch:
            patch.setenv("ZCH_TOKEN", READ_TOKEN)
            assert "read-only" in command(old.addresses, new.addresses, status=1)
        command(old.addresses, new.addresses)

        for shard in stranger.shards:
            with pytest.raises(zch.OutOfStep, match=f"moved to {new.addresses[0]}"):
                shard.claim(stranger.position.header()._replace(epoch=9), "late")
        assert rows_of(guest) == rows_of(embedded(4))
        train(trainer, 7)
        assert reader.digest() == undisturbed(7)
        assert answer_of(gateway, request).step == 7
        for token in (None, READ_TOKEN):
            with zch.connect(old.addresses, TABLES, token=token) as late:
                assert (late.world_size, late.digest()) == (1, undisturbed(7))

        kill(*old.processes)
        assert rows_of(guest) == rows_of(reader) == rows_of(embedded(7))
        # All new workers restart, so the gateway connects anew: to them, not to the old ones.
        trainer.save(tmp_path / "ckpt")
        kill(*new.processes)
        start_workers(1, port=int(new.addresses[0].split(":")[1]), checkpoint=tmp_path / "ckpt")
        assert answer_of(gateway, request).step == 7


def lost(*_):
    raise zch.Unavailable("lost")


def test_a_step_whose_commit_was_lost_before_a_resize_is_not_counted(start_workers, monkeypatch):
    old, new = start_workers(2), start_workers(1)
    with train(zch.connect(old.addresses, TABLES, seed=SEED), 2) as trainer:
        with monkeypatch.context() as patch:
            patch.setattr(GrpcTransport, "commit", lost)
            with pytest.raises(zch.Unavailable):
                train(trainer, 3)
        command(old.addresses, new.addresses)
        assert trainer.step == 2
        assert train(trainer, 4).digest() == undisturbed(4)


def test_an_optimizer_repeats_a_step_that_a_resize_left_behind(start_workers, monkeypatch):
    old, new = start_workers(2), start_workers(1)
    table = zch.Table("t", 1, optimizer=zch.optim.SGD(lr=1), init=zch.init.Zeros())
    with zch.connect(old.addresses, [table]) as store:
        embedding, optimizer = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
        embedding(torch.tensor([7])).sum().backward()
        with monkeypatch.context() as patch:
            patch.setattr(GrpcTransport, "commit", lost)
            with pytest.raises(zch.Unavailable):
                optimizer.step()
        command(old.addresses, new.addresses)
        optimizer.step()
        assert (store.step, store.lookup({"t": [7]})["t"].item()) == (1, -1)
