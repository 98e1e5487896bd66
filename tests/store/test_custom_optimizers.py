"""A user's optimizer keeps the same bits everywhere, and a failure of it changes nothing."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from checkpoint_support import output_of
from plugin_optimizers import FLAG, VARIABLES, Lion, Touchy
from same_bits_run import batches, train

import zch

TABLES = [
    zch.Table("sgd", 5, optimizer=Lion(), capacity=20, ttl=2),
    zch.Table("momentum", 16, optimizer=Lion(0.3, (0.5, 0.5)), min_count=2),
    zch.Table("adam", 3, optimizer=zch.optim.Adam()),
]
STEPS = [{t.name: step[t.name] for t in TABLES} for step in batches(range(4), 300)]


def result(store, steps=STEPS):
    with store:
        return train(store, steps)[-1], store.digest()


@pytest.fixture(scope="module")
def expected():
    return result(zch.Store(TABLES))


@pytest.mark.parametrize("world_size", [3, 48])
def test_every_world_size_and_a_reload(expected, world_size, tmp_path):
    train(store := zch.Store(TABLES, world_size=world_size), STEPS[:2])
    store.save(tmp_path)
    assert result(zch.Store.load(tmp_path, world_size=2), STEPS[2:]) == expected


def test_the_torch_backend_has_the_native_bits():
    steps = [{"sgd": step["sgd"]} for step in STEPS]
    stores = (zch.Store(TABLES[:1], backend=backend) for backend in ("native", "torch"))
    assert result(next(stores), steps) == result(next(stores), steps)


def on_a_group():
    return result(zch.Store(TABLES, group=torch.distributed.group.WORLD))


def test_a_group_of_one(expected, on_ranks):
    assert on_ranks(1, on_a_group) == [expected]


@pytest.mark.slow
def test_workers_recover_with_the_plugin_and_not_without(expected, start_workers, tmp_path):
    journal = f"--journal={tmp_path}"
    workers = start_workers(2, [FLAG, journal], variables=VARIABLES)
    with zch.connect(workers.addresses, TABLES) as store:
        train(store, STEPS[:3])
    for process in workers.processes:
        process.kill()
        process.wait()
    with pytest.raises(zch.ZchError, match=r"Lion is not defined.*--plugin"):
        start_workers(2, [journal])
    workers = start_workers(2, [FLAG, journal], variables=VARIABLES)
    assert result(zch.connect(workers.addresses, TABLES), STEPS[3:]) == expected


def test_a_worker_without_the_plugin_reads_and_takes_no_step(start_workers):
    addresses = start_workers(2, variables=VARIABLES).addresses
    with zch.connect(addresses, TABLES) as store:
        digest = store.digest()
        with pytest.raises(zch.InvalidInput, match=r"Lion is not defined.*--plugin MODULE"):
            train(store, STEPS[:1])
        assert (store.step, store.digest()) == (0, digest)
        store.update({"adam": STEPS[0]["adam"]})


def test_a_plugin_that_is_missing(start_workers):
    with pytest.raises(zch.ZchError, match=r"cannot import --plugin absent.*PYTHONPATH"):
        start_workers(1, ["--plugin=absent"])


@pytest.mark.slow
def test_the_commands_and_replicas_need_no_plugin(start_workers, tmp_path):
    train(store := zch.Store(TABLES), STEPS)
    store.save(tmp_path)
    saved = json.loads((tmp_path / "manifest.json").read_text())["tables"][-1]["optimizer"]
    settings = {"name": "Lion", "settings": {"betas": [0.9, 0.99]}, "state_size": 6}
    assert saved == {"kind": "Custom", "lr": 0.1, **settings}
    output_of("zch-reshard", tmp_path, "--to-world-size=4")
    assert all(word in output_of("zch", "inspect", tmp_path) for word in ("Lion", store.digest()))
    assert "Lion" in output_of("zch", "plan", tmp_path, "--memory=1GiB")
    with zch.connect(start_workers(1, [f"--follow={tmp_path}"]).addresses) as replica:
        assert all(map(torch.equal, replica.export("sgd"), store.export("sgd")))
    code = "import sys, zch; print(zch.open(sys.argv[1]).tables['sgd'].optimizer)"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert printed == "Lion(lr=0.1, betas=(0.9, 0.99))\n"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "raised KeyError"),
        ("infinity", "gave NaN or infinity"),
        ("return", "made new tensors"),
        ("rebind", "made new tensors"),
    ],
)
def test_a_failure_on_one_shard_refuses_the_step_on_all(fault, message):
    tables = [zch.Table("t", 2, optimizer=Touchy(fault=fault)), zch.Table("other", 2)]
    store, ids, grads = zch.Store(tables, world_size=4), torch.arange(50), torch.ones(50, 2)
    store.update({"t": (ids, grads)})
    digest, grads[-1] = store.digest(), 7
    with pytest.raises(zch.InvalidInput, match=f"table 't': Touchy.update {message}"):
        store.update({"t": (ids + 1, grads), "other": (ids, grads)})
    assert (store.step, store.digest()) == (1, digest)
    store.update({"t": (ids, grads / 2)})


def test_modules_and_schedulers():
    store = zch.Store([zch.Table("t", 2, optimizer=Touchy(0.5), init=zch.init.Zeros())])
    module, optimizer = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        module(torch.tensor([3, 3])).sum().backward()
        optimizer.step()
        scheduler.step()
    assert store.export("t")[1].tolist() == [[-1.5, -1.5]]


def test_alter_keeps_the_state_only_for_other_settings():
    store = zch.Store([zch.Table("t", 2, optimizer=Lion())])
    for changed, keeps in [
        (zch.Table("t", 2, optimizer=Lion(betas=(0.5, 0.5))), True),
        (zch.Table("t", 3, optimizer=Lion()), False),
        (zch.Table("t", 3, optimizer=zch.optim.RowwiseAdam()), False),
        (zch.Table("t", 3, optimizer=Lion()), False),
    ]:
        store.update({"t": ([1], torch.ones(1, store.tables["t"].dim))})
        store.alter(changed)
        assert store.records("t").state.any() == keeps


def versioned(size, **fields):
    methods = {"state_size": lambda self, dim: size, "update": lambda self, *_, **__: None}
    methods["__module__"] = __name__
    lines = [(name, object, default) for name, default in {"lr": 0.1, **fields}.items()]
    bases = (zch.optim.Custom,)
    return dataclasses.make_dataclass("Mine", lines, bases=bases, namespace=methods, frozen=True)


def test_a_class_that_has_changed_since_the_save(tmp_path):
    zch.Store([zch.Table("t", 2, optimizer=versioned(1, decay=0.5)())]).save(tmp_path)
    store, step = zch.Store.load(tmp_path), {"t": ([1], [[1, 1]])}
    for size, fields, message in [
        (2, {"decay": 0.5}, "with a state of 1"),
        (1, {}, "does not fit the class Mine"),
        (1, {"decay": 0.5, "more": 1}, "more=1"),
    ]:
        versioned(size, **fields)
        with pytest.raises(zch.InvalidInput, match=message):
            store.update(step)
    versioned(1, decay=0.9)
    store.update(step)


class Undecorated(Lion):
    decay = 0.5


def test_declarations_that_could_not_travel():
    for optimizer, message in [
        (Undecorated(), "under @dataclasses"),
        (zch.optim.Custom(0.1), "has an update method"),
        (Lion(lr=-1), "Lion's lr"),
        (Lion(betas=(0.9, torch.ones(1))), "a setting must be"),
        (Lion(betas=[0.9, 0.99]), "a setting must be"),
        (Touchy(fault=print), "a setting must be"),
        (versioned(-1)(), "state_size"),
        (versioned(10**9)(), "state_size"),
    ]:
        with pytest.raises(zch.InvalidInput, match=message):
            zch.Table("t", 2, optimizer=optimizer)
