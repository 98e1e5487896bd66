"""What a page takes for granted, and what must hold once it has been followed.

A scene sets the stage, yields while the page runs, and then checks the result. One that is named
for a heading lasts from there to the next scene.
"""

import contextlib
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from manual_pages import ROOT, blocks
from operation_helpers import issue

import zch

TABLES = [zch.Table("user", 4), zch.Table("item", 4)]
IDS = torch.arange(20_000)  # Enough to leave no bucket empty.
SCENES = {}


def scene(page):
    return lambda steps: SCENES.setdefault(page, steps)


def write_logs():
    random = np.random.default_rng(0)
    users, items = random.integers(40, size=(2, 600)).tolist()
    ratings = [
        (u, i, 1 + (u + i) // 16, at) for at, (u, i) in enumerate(zip(users, items, strict=True))
    ]
    files = {
        "ratings.csv": ["user,movie,rating", *(f"{u},{i},{r}" for u, i, r, _ in ratings)],
        "clicks.csv": ["user,item,clicked,price,day"]
        + [f"{u},sku-{i},{int(r > 2)},{i}.5,2024-01-{1 + t // 30:02}" for u, i, r, t in ratings],
    }
    for name, lines in files.items():
        Path(name).write_text("\n".join(lines))
    rows = "\n".join(f"{u}::{i:07}::{2 * r}::{t}" for u, i, r, t in ratings)
    Path("ratings.dat.gz").write_bytes(gzip.compress(rows.encode()))


def trained(store):
    store.update({table.name: (IDS, torch.ones(len(IDS), table.dim)) for table in TABLES})
    return store


def write_checkpoint():
    with trained(zch.Store(TABLES, world_size=4)) as store:
        store.save("ckpt")
        return store.digest()


def trained_workers(reader, start_workers, names=("127.0.0.1:50051", "127.0.0.1:50052")):
    addresses = start_workers(len(names)).addresses
    reader.addresses.update(zip(names, addresses, strict=True))
    with trained(zch.connect(addresses, TABLES)) as store:
        return store.digest()


def connect(reader, ports):
    return zch.connect([reader.addresses[f"127.0.0.1:{port}"] for port in ports])


@contextlib.contextmanager
def as_a_lone_rank():
    """With the variables that torchrun would set."""
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in alone.items():
            patch.setenv(name, value)
        try:
            yield
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()


@scene("README.md")
def readme(reader, start_workers):
    with as_a_lone_rank():
        yield
        with reader.names["store"] as store, zch.Store.load("ckpt") as saved:
            assert (store.world_size, store.step, store.digest()) == (2, 1, saved.digest())


@scene("README.md#on-your-own-log-with-no-code")
def readme_on_a_log(reader, start_workers):
    write_logs()
    yield
    with_label, without, plan = reader.printed
    assert "the hashing trick" in with_label and "HR@10" in without and "Recommended" in plan


@scene("checkpoints.md")
def checkpoints(reader, start_workers):
    model = torch.nn.Linear(4, 1)
    dense, store = torch.optim.Adam(model.parameters()), trained(zch.Store(TABLES))
    reader.names.update(zch=zch, store=store, model=model, dense=dense)
    yield
    names = reader.names
    assert torch.equal(names["extra"]["model"]["weight"], model.weight)
    assert len(json.loads(Path("ckpt/manifest.json").read_text())["deltas"]) == 1


@scene("formats.md")
def formats(reader, start_workers):
    (store := trained(zch.Store(TABLES))).save("ckpt")
    yield
    names = reader.names
    ids, rows = store.export("user", buckets=range(5, 6))
    assert (names["ids"].tolist(), names["rows"].tolist()) == (ids.tolist(), rows.tolist())


@scene("your-model.md#slots-for-a-table-of-your-own")
def slots(reader, start_workers):
    yield
    first, other, again = reader.names["slots"].tolist()
    assert first == again != other
    assert (
        f".{int(zch.bucket_of([42])[0])}." in blocks(ROOT / "docs" / "getting-started.md")[-1].text
    )


class Index(dict):
    """The reader's own nearest-neighbour index, of which the page needs one method."""

    def add_with_ids(self, rows, ids):
        assert (rows.dtype, ids.dtype) == (np.float32, np.int64)
        self.update(zip(ids.tolist(), rows.tolist(), strict=True))


@scene("tables.md#vectors-in-and-out")
def vectors(reader, start_workers):
    torch.manual_seed(0)
    names = reader.names
    names["index"] = Index()
    yield
    ids, vectors = zch.ids_of(names["skus"]).tolist(), names["vectors"].tolist()
    assert names["index"] == dict(zip(ids, vectors, strict=True))
    assert names["known"].tolist() == [True, False]
    assert names["rows"].tolist() == [vectors[7], [0] * 32]


@scene("frameworks.md")
def frameworks(reader, start_workers):
    pytest.importorskip("lightning")
    yield
    resumed = reader.names["resumed"]
    assert resumed.step == 16 and zch.Store.load("runs/last.ckpt.rows").digest() == resumed.digest()


@scene("serving.md#freeze-and-export")
def shipping(reader, start_workers):
    pytest.importorskip("onnxscript")
    yield
    names = reader.names
    expected = names["model"](torch.tensor([[7, 2**63 - 1]])).detach()
    torch.testing.assert_close(torch.from_numpy(names["scores"]), expected)
    assert names["known"].tolist() == [False, True] and names["rows"][1].tolist() == [1] * 8


@scene("tables.md#rows-in-bfloat16")
def large_tables(reader, start_workers):
    yield
    stats = reader.names["stats"]
    assert stats.spilled_bytes > 8 * 2**20 >= stats.bytes and stats.hit_rate == 0.5
    reader.names["store"].close()


@scene("tables.md")
def optimizers(reader, start_workers):
    yield
    assert reader.names["store"].export("user")[1].tolist() == [[-0.5] * 4]


@scene("your-model.md#on-a-process-group")
def groups(reader, start_workers):
    with as_a_lone_rank():
        yield
        reader.names["store"].close()
    assert zch.Store.load("ckpt").stats()["user"].rows == 2


@scene("checkpoints.md#saving-while-training-goes-on")
def saving(reader, start_workers):
    Path("mnt/shared").mkdir(parents=True)
    store = trained(zch.Store(TABLES))
    reader.names.update(zch=zch, store=store, model=zch.Embedding(store, "user"))
    yield
    assert (reader.names["frozen"].step, store.step) == (1, 2)
    assert reader.names["evaluated"](IDS).equal(store.lookup({"user": IDS})["user"])


@scene("tables.md#changing-and-reading-a-running-store")
def tables(reader, start_workers):
    write_checkpoint()
    Path("ids.txt").write_text("1\n2\n")
    reader.names.update(zch=zch, store=(store := zch.Store.load("ckpt")))
    yield
    assert reader.names["found"].found.tolist() == [True, True, False]
    assert set(store.tables) == {"user", "shop"} and "removed 2 rows" in reader.printed[-1]


@scene("serving.md#the-gateway")
def gateway(reader, start_workers):
    trained_workers(reader, start_workers)
    yield
    assert "127.0.0.1:50050" in reader.addresses  # Where the page's grpcurl goes.


@scene("checkpoints.md#inspecting-a-checkpoint-or-a-store")
def inspection(reader, start_workers):
    digest = write_checkpoint()
    trained_workers(reader, start_workers, ["a:50051", "b:50051"])
    yield
    of_checkpoint, _, of_id, verdict = reader.printed
    assert digest in of_checkpoint and digest in verdict
    assert json.loads(of_id)["records"]["user"]["count"] == 1


@scene("from-a-log.md#files")
def logs(reader, start_workers):
    write_logs()
    yield
    Path("clicks.csv").write_text("user,clicked\n1,0\n2,1\n12.5,0\n")
    with pytest.raises(AssertionError) as refusal:
        reader.run("zch train clicks.csv --ids user --label clicked")
    assert blocks(ROOT / "docs" / "from-a-log.md")[-1].text.strip() in str(refusal.value)


@scene("workers.md#access")
def operations(reader, start_workers):
    authority = issue(Path(), "ca")
    for name in ("worker", "me"):
        issue(Path(), name, authority)
    for name in ("token", "read-token"):
        Path(name).write_text(f"the-{name}\n")
    reader.names["zch"] = zch
    yield
    with reader.names["store"] as store:
        assert store.step == 0


@scene("world-size.md#planning")
def planning(reader, start_workers):
    write_logs()
    write_checkpoint()
    yield


@scene("world-size.md")
def resharding(reader, start_workers):
    digest = write_checkpoint()
    yield
    for path in ("ckpt", "ckpt16"):
        with zch.Store.load(path) as store:
            assert (store.world_size, store.digest()) == (16, digest)


@scene("world-size.md#resizing-a-running-store")
def resizing(reader, start_workers):
    digest = trained_workers(reader, start_workers)
    yield
    with connect(reader, range(50061, 50065)) as store:
        assert store.digest() == digest


@scene("serving.md")
def serving(reader, start_workers):
    write_checkpoint()
    yield
    with connect(reader, [50061, 50062]) as replicas, zch.Store.load("ckpt") as saved:
        assert torch.equal(replicas.export("user")[1], saved.export("user")[1].half().float())


@scene("from-a-log.md")
def train(reader, start_workers):
    write_logs()
    yield
    assert Path("items.parquet").exists()
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


@scene("your-model.md")
def training(reader, start_workers):
    yield
    assert reader.names["store"].export("item")[0].tolist() == [1, 2, 3, 4, 5, 6]


@scene("workers.md")
def workers(reader, start_workers):
    Path("token").write_text("the-token\n")
    yield


@scene("your-model.md#evaluating-a-model")
def evaluating(reader, start_workers):
    write_logs()
    yield


@scene("frameworks.md#fsdp2")
@scene("workers.md#the-journal")
def bare(reader, start_workers):
    yield
