"""Workers with a --checkpoint-root move their own files, and touch none outside it."""

import concurrent.futures
import types

import pytest
from checkpoint_support import TABLES, delta_paths, digest_at, litter, shard_paths, train

import zch
from zch.checkpoint.commit import drafting
from zch.checkpoint.reader import Checkpoint
from zch.errors import NotShared
from zch.serving.launch import local_workers
from zch.shard import streams
from zch.store import client_of
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.calls import Calls
from zch.transport.grpc.credentials import Credentials
from zch.transport.grpc.remote import RemoteShard

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FULL, READ = "the-full-token-0123456789", "the-read-token-0123456789"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    root, outside = home / "root", home / "root-not"
    root.mkdir(), outside.mkdir()
    (root / "out").symlink_to(outside)
    (root / "loop").symlink_to(root / "loop")
    (home / "in").symlink_to(root)
    (home / "full").write_text(FULL), (home / "read").write_text(READ)
    flags = [f"--checkpoint-root={home}/in", f"--token-file={home}/full"]
    with (
        local_workers(2, flags=[*flags, f"--read-token-file={home}/read"]) as workers,
        zch.connect(workers.addresses, TABLES, token=FULL) as store,
    ):
        yield types.SimpleNamespace(
            home=home, root=root, store=train(store, 2), addresses=workers.addresses
        )


@pytest.fixture
def no_records_here(monkeypatch):
    monkeypatch.delattr(RemoteShard, "dump")
    monkeypatch.delattr("zch.transport.grpc.remote._restore_requests")


def ask_to_write(store, file):
    """By the bare RPC: `RemoteShard.save` resolves the path, and streams if it is refused."""
    transport = client_of(store).transport
    shard = transport.shards[0]
    header = codec.encode_header(transport.position.header(), shard.buckets)
    request = pb.SaveRequest(header=header, path=str(file))
    Calls(shard.name, shard.channel, 60, Credentials.load(FULL).metadata).replies(
        "Save", lambda: request
    )


@pytest.mark.parametrize("path", ["{}/root/a/b", "root/relative", "in/linked", "root-not/../in/up"])
def test_the_workers_write_and_read(served, no_records_here, monkeypatch, path):
    monkeypatch.chdir(served.home)
    store, path = served.store, path.format(served.home)
    store.save(path)
    train(store, 1).save(path, delta=True)
    digest = store.digest()
    train(store, 1).restore(path)
    path = served.home / path
    assert (store.digest(), digest_at(path)) == (digest, digest)
    assert (len(delta_paths(path)), litter(path)) == (1, set())


@pytest.mark.parametrize("path", ["root-not/a", "root/out/b", "root/../root-not/c"])
def test_outside_the_root_the_client_streams(served, path):
    store, path = served.store, served.home / path
    with pytest.warns(RuntimeWarning, match="--checkpoint-root, so the records were streamed"):
        store.save(path)
    digest = store.digest()
    train(store, 1).restore(path)
    assert (store.digest(), litter(path)) == (digest, set())


@pytest.mark.parametrize("way", ["root-not", "root/out", "root/../root-not", "root/loop/../out"])
def test_a_worker_resolves_the_path_itself(served, way):
    real, named = served.home / "root-not/d", served.home / way / "d"
    with drafting(real) as draft:
        name = draft.shard_paths(1)[0].name
        with pytest.raises(NotShared, match="--checkpoint-root"):
            ask_to_write(served.store, named / name)
        assert not (real / name).exists()


@pytest.mark.parametrize("name", ["notes.txt", "shard-000-of-001-0123456789abcdef.safetensors"])
def test_a_worker_writes_only_what_a_save_has_announced(served, name):
    file = served.root / "announced" / name
    with drafting(file.parent), pytest.raises(NotShared, match="no save"):
        ask_to_write(served.store, file)
    assert not file.exists()


def test_a_file_that_links_out_is_read_by_the_client(served, monkeypatch):
    store, path, read_here = served.store, served.root / "links out", []
    store.save(path)
    file, chunks = shard_paths(path)[0], Checkpoint.chunks
    file.symlink_to(file.rename(served.home / "root-not" / file.name))
    monkeypatch.setattr(Checkpoint, "chunks", lambda *a: read_here.append(a[1]) or chunks(*a))
    store.restore(path)
    assert range(384) in read_here


def test_damage_that_a_worker_finds_changes_nothing(served, no_records_here):
    store, path = served.store, served.root / "damaged"
    store.save(path)
    digest, file = train(store, 1).digest(), shard_paths(path)[1]
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(zch.CheckpointError, match=f"worker .*{file.name} is damaged"):
        store.restore(path)
    assert store.digest() == digest


def test_the_read_only_token_makes_no_worker_write(served, monkeypatch):
    written, write = [], streams.write_shard
    monkeypatch.setattr(streams, "write_shard", lambda *a: written.append(a[0]) or write(*a))
    with zch.connect(served.addresses, token=READ) as reader:
        reader.save(path := served.root / "by a reader")
    assert (sorted(written), digest_at(path)) == (shard_paths(path), served.store.digest())


@pytest.mark.parametrize("delta", [False, True])
def test_saves_beside_steps_and_lookups_each_hold_one_step(served, no_records_here, delta):
    store, path = served.store, served.root / f"beside {delta}"
    digests = {store.step: store.digest()}

    def save_often():
        with zch.connect(served.addresses, token=FULL) as saver:
            return [saver.save(path, delta=delta) or digest_at(path) for _ in range(4)]

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save_often)
        while not saving.done():
            train(store, 1, 200).lookup({"sgd": [1, 2]})
            digests[store.step] = store.digest()
    assert set(saving.result()) <= set(digests.values())
    assert not litter(path)
