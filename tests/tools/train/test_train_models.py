"""What `zch train` learns and reports."""

import collections

import pytest
import torch
from training_support import ITEMS, ROWS, USERS, invoke, report

import zch
from zch.core.native import core
from zch.tools.metrics import Scores
from zch.tools.train.settings import LABEL_MODELS


@pytest.mark.parametrize("model", LABEL_MODELS)
def test_each_model_learns(log, model):
    result = report(log, f"--model={model}", "--epochs=3")
    assert result["auc"] > 0.95
    assert result["log_loss"] < 0.3
    assert (result["rows"], result["test_rows"], result["step"]) == (ROWS, ROWS // 5, 3 * 38)
    assert result["tables"] == {
        "user": {"rows": USERS},
        "item": {"rows": ITEMS},
        "tags": {"rows": 2},
    }


@pytest.mark.parametrize(
    ("tables", "dense"),
    [("sgd", "sgd"), ("adagrad", "adagrad"), ("adam", "adamw"), ("adamw", "adam")],
)
def test_each_optimizer_learns_at_its_default_rate(log, tables, dense):
    flags = f"--optimizer={tables}", f"--dense-optimizer={dense}", "--epochs=3"
    assert report(log, *flags)["auc"] > 0.9


def test_the_hashing_trick_collides_and_loses(log, tmp_path):
    result = report(log, "--compare-hashing", "--epochs=2", f"--plot={tmp_path / 'curves.png'}")
    owners = collections.Counter(core.mix(2**63 + user) % USERS for user in range(USERS))
    sharing = sum(count for count in owners.values() if count > 1)
    assert result["hashing"]["tables"]["user"]["collision_share"] == sharing / USERS
    assert result["hashing"]["auc"] < result["auc"] - 0.03
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert result["digest"] == report(log, "--epochs=2")["digest"]  # Watching changes nothing.


def test_a_time_split_tests_on_the_latest_rows(tmp_path):
    lines = [f"{at},{at % 2},{at // 2}" for at in range(1000)]
    (tmp_path / "log.csv").write_text("\n".join(["user,liked,at", *reversed(lines)]))
    columns = "--label=liked", "--ids=user", "--time=at"
    report(tmp_path / "log.csv", f"--save={tmp_path / 'ckpt'}", columns=columns)
    assert zch.Store.load(tmp_path / "ckpt").export("user")[0].tolist() == list(range(800))


def test_the_text_report_gives_the_same_figures(log):
    result, text = report(log, "--compare-hashing"), invoke(log, "--compare-hashing").stdout
    for figure in (f"{result['auc']:.4f}", f"{result['hashing']['auc']:.4f}", result["digest"]):
        assert figure in text


def test_auc_is_the_share_of_pairs_in_order():
    torch.manual_seed(0)
    logits, labels = torch.randint(-4, 5, (200,)) * 0.37, torch.randint(2, (200,)).float()
    scores = Scores()
    for part in torch.arange(200).split(70):
        scores.add(logits[part], labels[part])
    gaps = logits[labels == 1][:, None] - logits[labels == 0]
    assert scores.auc() == pytest.approx(float((gaps.sign() + 1).mean() / 2))
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
    assert scores.log_loss() == pytest.approx(float(loss))


def test_ids_that_got_no_row_still_collide_under_hashing(tmp_path):
    users = [*range(10)] * 30 + [*range(100, 400)]
    lines = [f"{user},{at % 2},{at}" for at, user in enumerate(users * 2)]
    (tmp_path / "log.csv").write_text("\n".join(["user,liked,at", *lines]))
    flags = "--min-count=5", "--test-share=0.5", "--compare-hashing"
    columns = "--label=liked", "--ids=user", "--time=at"
    result = report(tmp_path / "log.csv", *flags, columns=columns)
    assert result["tables"]["user"]["rows"] == 10
    assert result["hashing"]["collision_share"] == 1  # 310 IDs in 10 rows.


def test_an_empty_column_is_warned_of(tmp_path):
    lines = [f"{at % 5},,,{at % 2}" for at in range(100)]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,price,liked", *lines]))
    with pytest.warns(RuntimeWarning, match="is empty") as caught:
        report(tmp_path / "log.csv", columns=("--label=liked", "--ids=user,item", "--dense=price"))
    assert [str(warning.message).split("'")[1] for warning in caught] == ["item", "price"]
