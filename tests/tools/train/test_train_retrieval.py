"""`zch train` without a label: its split, its measures, its two models and its export."""

import json
import math
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from processes import free_ports
from training_support import invoke, report

import zch
from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import read_log
from zch.tools.metrics import Ranks
from zch.tools.train import histories
from zch.tools.train.histories import Histories
from zch.tools.train.retrievers import SASRec

USERS, ITEMS = 300, 200
COLUMNS = ("--ids=user,item", "--time=at")
SMALL = ("--dim=16", "--negatives=32", "--epochs=4")
MODELS = {"two-tower": (), "sasrec": ("--history=6", "--dropout=0.1")}


@pytest.fixture(scope="module")
def walks(tmp_path_factory):
    """Each user walks round one of ten rings of items. The rows are in no order."""
    random, lines = np.random.default_rng(0), []
    for user in range(USERS):
        start = random.integers(20)
        lines += [
            f"u{user},i{user % 10}-{(start + at) % 20},{at},shop{user % 10}"
            for at in range(1 + user % 13)
        ]
    path = tmp_path_factory.mktemp("log") / "walks.csv"
    path.write_text("\n".join(["user,item,at,shop", *random.permutation(lines)]))
    return path


def trained(log, model, *flags, columns=COLUMNS):
    return report(log, f"--model={model}", *SMALL, *MODELS[model], *flags, columns=columns)


@pytest.mark.parametrize(("model", "least"), [("two-tower", 0.4), ("sasrec", 0.8)])
def test_a_model_beats_popularity_and_hashing(walks, model, least, tmp_path):
    found = trained(walks, model, "--compare-hashing", f"--plot={tmp_path / 'curves.png'}")
    assert (found["users"], found["items"]) == (USERS, ITEMS)
    assert found["test_rows"] == sum(user % 13 >= 2 for user in range(USERS))
    assert found["train_rows"] == found["rows"] - 2 * found["test_rows"]
    assert min(found["hr@10"], found["validation"]["hr@10"]) > least
    assert found["ndcg@10"] > found["hashing"]["ndcg@10"] > found["popularity"]["ndcg@10"]
    assert (tmp_path / "curves.png").stat().st_size


def test_repeats_do_not_give_the_answer_away(walks, tmp_path):
    """Each user draws from 50 items of its own, so no model can expect more than a fifth."""
    draws = np.random.default_rng(0).integers(50, size=(60, 100))
    lines = (f"{user},{user}-{item},{at}\n" for (user, at), item in np.ndenumerate(draws))
    (log := tmp_path / "log").write_text("user,item,at\n" + "".join(lines))
    found = trained(log, "two-tower", "--epochs=8", "--dim=32")
    assert not found["skips_seen"] and 0.05 < found["hr@10"] < 0.35
    assert trained(walks, "two-tower", "--epochs=1")["skips_seen"]


def test_the_export_says_which_items_it_has_no_row_or_no_name_for(walks, tmp_path):
    flags = f"--export-items={tmp_path / 'items'}", f"--save={tmp_path / 'ckpt'}", "--epochs=1"
    trained(walks, "two-tower", *flags, "--min-count=8")
    items = pq.read_table(tmp_path / "items").to_pydict()
    assert items["trained"] == [n >= 8 for n in items["events"]] and len(set(items["trained"])) == 2
    (folder := tmp_path / "log" / "item=new").mkdir(parents=True)
    (folder / "part").write_text("user,at\n1,1\n1,2\n1,3\n")
    with pytest.warns(RuntimeWarning, match=f"{sum(items['trained'])} trained items are not in"):
        trained(folder.parent, "two-tower", *flags, "--resume")
    assert pq.read_table(tmp_path / "items")["item"].to_pylist() == ["new"]
    refused = invoke(folder.parent, f"--export-items={folder / 'items'}", columns=COLUMNS)
    assert "would be read as a part of the log" in refused.output


@pytest.mark.parametrize("model", MODELS)
def test_a_run_that_resumes_on_workers_keeps_every_bit(walks, model, tmp_path):
    trained(walks, model, "--epochs=1", f"--save={tmp_path}")
    resumed = trained(walks, model, "--epochs=2", f"--resume={tmp_path}", "--world-size=2")
    assert resumed == trained(walks, model, "--epochs=2")
    refused = invoke(walks, f"--resume={tmp_path}", "--label=at", columns=["--ids=user,item"])
    assert "was trained without --label" in refused.output


def test_only_events_are_counted_and_the_export_has_their_rows(walks, tmp_path):
    flags = f"--save={tmp_path / 'ckpt'}", f"--export-items={tmp_path / 'items'}", "--epochs=2"
    trained(walks, "two-tower", *flags, columns=["--ids=user,shop,item", "--dense=at"])
    items = pq.read_table(tmp_path / "items").to_pydict()
    assert sorted(items["item"]) == sorted(
        {line.split(",")[1] for line in walks.read_text().split()[1:]}
    )
    assert zch.ids_of(items["item"]).tolist() == items["id"]
    store = zch.Store.load(tmp_path / "ckpt")
    assert store.records("item", items["id"]).count.tolist() == [2 * n for n in items["events"]]
    assert store.lookup({"item": items["id"]})["item"].tolist() == items["vector"]


@pytest.mark.parametrize(
    ("cells", "kind", "exported"),
    [
        ([-5, 3, 2**62], pa.int64(), [-5, 3, 2**62]),
        (["3.0", " 4", "5|6"], pa.string(), [3, 4, 5, 6]),
        ([1, 2, 2**64 - 1], pa.uint64(), ["1", str(2**64 - 1), "2"]),
        (["007", "7", f"[café, {2**63}]"], pa.string(), ["007", "7", str(2**63), "café"]),
    ],
)
def test_an_item_is_exported_as_the_log_has_it(tmp_path, cells, kind, exported):
    pq.write_table(pa.table({"user": [1] * 3, "item": pa.array(cells, kind)}), tmp_path / "log")
    invoke(tmp_path / "log", f"--export-items={tmp_path / 'items'}", columns=["--ids=user,item"])
    assert sorted(pq.read_table(tmp_path / "items")["item"].to_pylist()) == exported


def test_the_split_and_the_sequences(tmp_path, monkeypatch):
    rows = [(1, 10 + at, 9 - at) for at in range(8)] + [
        (2, 5, 0),
        (2, "6|7", 0),
        (3, 8, 1),
        ("", 9, 1),
    ]
    (path := tmp_path / "log").write_text("u,i,t\n" + "".join(f"{u},{i},{t}\n" for u, i, t in rows))
    with pytest.warns(RuntimeWarning, match="1 rows have no 'u' or no 'i'"):
        data = Histories(read_log(LogSpec(path, ("u", "i"), time="t")), by_time=True, seed=0)
    items = data.catalogue[data.items]
    assert items[data.train_events].tolist() == [17, 16, 15, 14, 13, 12, 5, 8]
    assert data.held_out(data.train_ends[data.tested] + 1).ids["i"].values.tolist() == [10, 7]
    assert [items[a:b].tolist() for a, b in data.sequences(3)] == [[15, 14, 13, 12], [17, 16, 15]]
    monkeypatch.setattr(histories, "MAX_EVENTS", 11)
    with pytest.raises(zch.InvalidInput, match="more than 11 events"):
        Histories(read_log(LogSpec(path, ("u", "i"))), by_time=False, seed=0)


def test_ranks_beside_a_sort():
    random = np.random.default_rng(0)
    scores, chosen = random.integers(8, size=(300, 30)), random.integers(30, size=300)
    seen, places = random.random((300, 30)) < 0.3, []
    for line, own, gone in zip(scores, chosen, seen, strict=True):
        places.append(
            sorted(range(30), key=lambda item: 1 if gone[item] else -line[item]).index(own)
        )
    (ranks := Ranks()).add(torch.tensor(scores).float(), torch.tensor(chosen), seen.nonzero())
    assert ranks.hit_rate() == np.mean([place < 10 for place in places])
    assert ranks.ndcg() == pytest.approx(np.mean([(p < 10) / math.log2(p + 2) for p in places]))


def test_the_sampled_loss_tends_to_the_full_softmax():
    store, ids = zch.Store([zch.Table("item", 4, init=zch.init.Normal(0, 0.5))]), torch.arange(20)
    store.update({"item": (ids.repeat_interleave(ids**2 + 1), torch.zeros(2490, 4))})
    model = SASRec(store, "item", 2**16, history=5, dropout=0)
    sequence = torch.tensor([3, 19, 0, 7])
    # Each prefix alone, so a model that saw later items would differ too.
    queries = torch.cat([model.queries(sequence[:n], torch.tensor([n])) for n in (1, 2, 3)])
    full = torch.nn.functional.cross_entropy(
        queries @ model.items(ids).T, sequence[1:], reduction="sum"
    )
    assert model(sequence, torch.tensor([4])).item() == pytest.approx(full.item(), rel=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ids=user", "name the column to predict with --label; or"),
        ("--ids=user,item --model=dlrm", "dlrm predicts a label"),
        ("--ids=user,item --model=sasrec", "name their times with --time"),
        ("--ids=user,shop,item --time=at --model=sasrec", "sasrec reads only"),
        ("--ids=user,item --label=at --model=sasrec", "leave out --label"),
        ("--ids=user,item --label=at --export-items=x", "leave out --label"),
        ("--ids=user,item --label=at --negatives=5", "--negatives means nothing to deepfm"),
        ("--ids=user,item --test-share=0.1", "tests on each user's last event"),
        ("--ids=user,item --export-items=/", "must name a file"),
        ("--ids=item,user --list-separator=-", "several IDs in a cell"),
        ("--ids=user,item --export-items=LOG", "would overwrite the log"),
    ],
)
def test_a_refusal(walks, flags, message):
    result = invoke(walks, columns=flags.replace("LOG", str(walks)).split())
    assert result.exit_code != 0 and message in " ".join(result.output.split())


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_two_trainers_agree_with_one(walks, model, tmp_path):
    flags = [f"--model={model}", *SMALL, *MODELS[model], "--batch-size=128", "--epochs=1"]
    flags += ["--dropout=0"] * (model == "sasrec")
    port = f"--master-port={free_ports(1)}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", port]
    command = [*torchrun, "-m", "zch", "train", walks, *COLUMNS, *flags, "--json"]
    both = json.loads(
        subprocess.check_output([*command, f"--export-items={tmp_path / 'items'}"], timeout=200)
    )
    alone = report(walks, *flags, columns=COLUMNS)
    assert all(both[key] == alone[key] for key in ("step", "tables", "popularity"))
    assert both["ndcg@10"] == pytest.approx(alone["ndcg@10"], abs=0.02)
    assert len(pq.read_table(tmp_path / "items")) == ITEMS
