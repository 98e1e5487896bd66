"""Flags, the TOML file, and what is refused before any training."""

import pytest
from training_support import invoke, report

import zch

TOML = """
model = "Sparse_NN"
capacity = 1e6
[tables]
optimizer = "sgd"
lr = 3
momentum = 0.5
weight_decay = 0.001
[dense]
optimizer = "AdamW"
lr = 0.01
momentum = 0.8
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_two_parts_get_their_own_settings_and_flags_win(log, tmp_path, encoding):
    (tmp_path / "run.toml").write_text(TOML, encoding, newline="\r\n")
    flags = f"--config={tmp_path / 'run.toml'}", "--lr=2", "--dense-weight-decay=0.2"
    assert report(log, *flags, f"--save={tmp_path / 'ckpt'}")["model"] == "sparse-nn"
    assert zch.Store.load(tmp_path / "ckpt").tables["user"].optimizer == zch.optim.SGD(
        2, 0.5, 0.001
    )
    (group,) = zch.load_extra(tmp_path / "ckpt")["zch-train"]["dense"]["param_groups"]
    assert (group["lr"], group["betas"], group["weight_decay"]) == (0.01, (0.8, 0.999), 0.2)


def test_a_resumed_run_takes_new_rates(log, tmp_path):
    report(log, f"--save={tmp_path}")
    before = zch.Store.load(tmp_path).export("user")[1], zch.load_extra(tmp_path)
    report(log, f"--save={tmp_path}", "--resume", "--epochs=2", "--lr=0", "--dense-lr=0")
    assert zch.Store.load(tmp_path).export("user")[1].equal(before[0])
    weights = (
        e["zch-train"]["model"]["head.top.0.weight"] for e in (before[1], zch.load_extra(tmp_path))
    )
    assert next(weights).equal(next(weights))


def test_a_checkpoint_warns_of_another_split_and_of_being_replaced(log, tmp_path):
    report(log, f"--save={tmp_path}")
    with pytest.warns(RuntimeWarning, match="will flatter it"):
        report(log, f"--resume={tmp_path}", "--time=at")
    with pytest.warns(RuntimeWarning, match="will be replaced"):
        report(log, f"--save={tmp_path}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--momentum=0.9"], "has no momentum"),
        (["--dense-lr=-1"], "the dense part"),
        (["--world-size=5"], "use 4 or 6"),
        (["--world-size=2", "--connect=a:1"], "give one"),
        (["--plot=nowhere/curves.png"], "a directory that exists"),
        (["--resume"], "give --resume a checkpoint"),
        (["--resume=ckpt", "--model=dlrm"], "--model deepfm, not dlrm"),
        (["--resume=ckpt", "--ids=at"], "--ids user,item,tags, not"),
        (["--resume=ckpt", "--text-ids=user"], "--text-ids (none), not user"),
        (["--resume=ckpt", "--weight-decay=0.1"], "--weight-decay 0.0, not 0.1"),
        (["--resume=ckpt", "--compare-hashing"], "would have a lead"),
        (["--save=new", "--resume"], "leave out --resume"),
        (["--capacity=0"], "in the flags, capacity must be"),
        (["--config=top.toml"], "under [tables] or [dense]"),
        (["--resume=later"], "another version of zch train"),
        (["--resume=plain"], "no model of zch train"),
        (["--config=typo.toml"], "did you mean 'momentum'"),
        (["--positive-from=9"], "labels are negative"),
        (["--test-share=0.00001"], "the test rows have 0 positive"),
        (["--optimizer=sgd", "--dense-optimizer=sgd", "--lr=1e30"], "learning rate"),
    ],
)
def test_a_slip_names_its_remedy(log, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    if "--resume=ckpt" in flags:
        report(log, "--save=ckpt")
    zch.Store([]).save("plain")
    zch.Store([]).save("later", extra={"zch-train": {"version": 2}})
    (tmp_path / "typo.toml").write_text("[dense]\nmomentun = 0.9")
    (tmp_path / "top.toml").write_text("lr = 0.1")
    result = invoke(log, *flags)
    assert result.exit_code != 0
    assert words in result.output


def test_the_help_gives_each_default_once(log):
    words = " ".join(invoke(log, "--help").output.split())
    assert "[default: adam] --dense-lr" in words and "[default: 512] --test-share" in words
