"""`records`, `top` and `zch inspect --top`, beside the dictionary model."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from dictionary_model import StoreModel

import zch
from zch.cli.main import main

TABLES = [zch.Table("t", 3, optimizer=zch.optim.Adam(), min_count=2), zch.Table("empty", 2)]
TABLES.append(zch.Table("plain", 2, optimizer=zch.optim.SGD()))


@pytest.fixture(params=["embedded", "on workers"])
def filled(request, start_workers, monkeypatch, tmp_path):
    """The store, the model's table, and what `zch inspect` is given."""
    monkeypatch.setattr(zch.limits, "CHUNK_BYTES", 2000)
    addresses = ",".join(start_workers(2).addresses) if request.param == "on workers" else None
    with zch.connect(addresses, TABLES) if addresses else zch.Store(TABLES, world_size=3) as store:
        model, random = StoreModel(TABLES), np.random.default_rng(0)
        for _ in range(3):
            ids = (random.integers(400, size=600) % random.integers(1, 400, 600) - 5).tolist()
            for each in (store, model):
                each.update(
                    {"t": (ids, np.ones((600, 3), "f4")), "plain": ([1], np.ones((1, 2), "f4"))}
                )
        store.save(tmp_path)
        yield store, model.tables["t"], addresses or str(tmp_path)


def test_records_and_the_most_counted(filled):
    store, model, target = filled
    asked = [3, 2**63 - 1, *range(-9, 400), 3]
    found, live = store.records("t", asked), {i: r for i in asked if (r := model.get(i))}
    assert found.ids.tolist() == asked and found.found.tolist() == [i in live for i in asked]
    for at, id_ in enumerate(asked):
        line = [column[at].tolist() for column in found[2:]]
        if record := live.get(id_):
            rows = [np.ravel(part).tolist() for part in (record.weights, record.state)]
            assert line == [*rows, record.count, record.step]
        else:
            assert line == [[0] * 3, [0] * 6, 0, 0]

    everything, some = store.records("t"), store.records("t", buckets=range(200, 500))
    assert everything.ids.tolist() == sorted(live)
    assert all(map(torch.equal, everything, store.records("t", everything.ids)))
    assert some.ids.equal(store.export("t", buckets=range(200, 500))[0])
    assert store.records("empty", [1]).state.shape == (1, 1)
    assert store.records("plain").state.shape == (1, 0) and not len(store.top("empty", 3)[0])

    ranked = sorted(((i, r.count) for i, r in live.items()), key=lambda pair: (-pair[1], pair[0]))
    for n in (1, 40, 10**6):
        assert list(zip(*(part.tolist() for part in store.top("t", n)), strict=True)) == ranked[:n]
    report = json.loads(CliRunner().invoke(main, ["inspect", target, "--top=40", "--json"]).output)
    assert [tuple(line.values()) for line in report["top"]["t"]] == ranked[:40]
    assert str(ranked[0][1]) in CliRunner().invoke(main, ["inspect", target, "--top=1"]).output


def test_bad_arguments():
    store = zch.Store(TABLES)
    for call, message in [
        (lambda: store.records("t", [1], buckets=range(2)), "IDs or buckets"),
        (lambda: store.records("t", np.zeros(2**22 + 1, np.int64)), "4,194,304"),
        (lambda: store.top("t", 0), "n must"),
        (lambda: store.top("u", 1), "'u'"),
    ]:
        with pytest.raises(zch.InvalidInput, match=message):
            call()
