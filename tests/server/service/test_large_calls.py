"""Lookups and steps that go in pieces, on the wire or through shared memory, change no bit."""

import contextlib

import pytest
import torch
from operation_helpers import scrape
from processes import free_ports
from service_helpers import same_bits
from trainer_support import together

import zch
from zch.serving.launch import local_workers

TABLES = [
    zch.Table("wide", 96, optimizer=zch.optim.Adam(lr=0.01)),
    zch.Table("odd", 37, capacity=20_000),
    zch.Table("one", 1),
]
SIZE = 60_000  # Of each table's IDs. Each of two workers then has over 8 MiB of rows.


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def fleet(request, tmp_path_factory):
    zch.Store(TABLES).save(blank := tmp_path_factory.mktemp("large") / "blank")
    with local_workers(request.param, metrics_port=(port := free_ports(2))) as workers:
        yield workers.addresses, port, blank


@pytest.fixture(params=["0", "1"], ids=["wire", "shared memory"])
def connect(request, fleet, monkeypatch):
    """Each test must have used shared memory, or not, as it meant to."""
    addresses, port, blank = fleet
    monkeypatch.setenv("ZCH_SHARED_MEMORY", request.param)
    with zch.connect(addresses) as store:
        store.restore(blank)
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(zch.connect(addresses, TABLES, **options))
        assert (scrape(port)["zch_shared_memory_bytes",] > 0) == (request.param == "1")


def batch(seed, size=SIZE):
    random = torch.Generator().manual_seed(seed)
    ids = {t.name: torch.randint(-2 * SIZE, 2 * SIZE, (size,), generator=random) for t in TABLES}
    return {t.name: (ids[t.name], torch.randn(size, t.dim, generator=random)) for t in TABLES}


def ids_of(gradients):
    return {name: ids for name, (ids, _) in gradients.items()}


pytestmark = pytest.mark.filterwarnings("ignore:table 'odd' is full")


def test_lookups_and_steps(connect):
    store, embedded = connect(), zch.Store(TABLES)
    for seed, size in enumerate([SIZE, 3000, SIZE]):
        gradients = batch(seed, size)
        ours, theirs = (s.lookup(ids_of(gradients)) for s in (store, embedded))
        assert all(same_bits(ours[name], theirs[name]) for name in theirs)
        for each in (store, embedded):
            each.update(gradients)
    ids = torch.arange(SIZE // 2)
    for each in (store, embedded):
        each.assign("wide", ids, gradients["wide"][1][::2], state=torch.ones(len(ids), 192))
        each.remove("one", torch.arange(-(2**20), 2**17))
    assert torch.equal(store.contains("wide", ids - 99), embedded.contains("wide", ids - 99))
    assert store.digest() == embedded.digest()


def test_bfloat16_rounds_as_torch_does(connect):
    store, embedded = connect(wire_dtype="bfloat16"), zch.Store(TABLES)
    ids, gradients = torch.arange(2 * SIZE), torch.randn(2 * SIZE, 96)
    store.update({"wide": (ids, gradients)})
    embedded.update({"wide": (ids, gradients.bfloat16())})
    assert store.digest() == embedded.digest()
    ours, theirs = (s.lookup({"wide": ids.flip(0) - 7})["wide"] for s in (store, embedded))
    assert same_bits(ours, theirs.bfloat16().float())


@pytest.mark.parametrize(("mode", "length"), [("sum", 1), ("mean", 1), ("max", 1), ("mean", 3)])
def test_bags(connect, mode, length):
    ids = batch(0)["wide"][0].reshape(-1, length)
    results = []
    for store in (connect(), zch.Store(TABLES)):
        optimizer, pooled = (
            zch.StoreOptimizer(store),
            zch.EmbeddingBag(store, "wide", mode=mode)(ids),
        )
        pooled.square().sum().backward()
        optimizer.step()
        results.append((pooled.detach().numpy().tobytes(), store.digest()))
    assert results[0] == results[1]


def test_two_trainers(connect):
    """Halving is exact, and each ID's gradient is the first trainer's plus the second's."""
    stores, embedded = [connect(rank=rank, trainers=2) for rank in (0, 1)], zch.Store(TABLES)
    ids = [torch.arange(SIZE), torch.arange(SIZE // 2, 3 * SIZE // 2).flip(0)]
    gradients = torch.randn(2, SIZE, 96)
    together(stores, lambda rank, store: store.update({"wide": (ids[rank], gradients[rank])}))
    embedded.update({"wide": (torch.cat(ids), gradients.flatten(0, 1) / 2)})
    assert stores[0].digest() == embedded.digest()


@pytest.mark.parametrize("position", [0, -1])
def test_one_nan_refuses_the_step(connect, position):
    store, gradients = connect(), batch(0)
    store.update(gradients)
    before, (ids, rows) = store.digest(), gradients["odd"]
    rows[position, position] = torch.nan
    with pytest.raises(zch.InvalidInput, match=f"'odd': the gradient of ID {ids[position]} is not"):
        store.update(gradients)
    assert store.digest() == before
    store.update(batch(1))
    assert store.step == 2


def test_a_reader_sees_a_step_as_soon_as_its_update_has_returned(connect):
    """The worker answers before it has written the rows."""
    store, reader, embedded = connect(), connect(), zch.Store(TABLES)
    for seed in range(3):
        gradients = batch(seed)
        embedded.update(gradients)
        last = {"wide": gradients["wide"][0][-5:]}
        expected = embedded.lookup(last)["wide"]
        store.update(gradients)
        assert same_bits(reader.lookup(last)["wide"], expected)


def test_rejections_are_reported(connect):
    store = connect()
    with pytest.warns(RuntimeWarning, match="'odd' is full") as caught:
        store.update(batch(0))
    assert f" {store.stats()['odd'].rejected:,} new IDs" in str(caught[0].message)
