"""What `zch inspect` shows of workers, healthy or not."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from inspection_support import IDS, TABLES, report_of, run, train, words_of

import zch
from zch.transport.grpc.remote import RemoteShard


def test_each_worker_is_shown_in_rank_order(start_workers, monkeypatch):
    addresses = start_workers(2, flags=["--max-memory=1GiB"]).addresses
    with zch.connect(addresses, TABLES) as store:
        digest = train(store).digest()
    shares = np.bincount(np.asarray(zch.bucket_of([*IDS, -1])) // 384).tolist()

    report = report_of(addresses[::-1])
    assert (report["step"], report["world_size"], report["digest"]) == (2, 2, digest)
    assert report["skew"] == {"steps": 0, "rows": pytest.approx(max(shares) / np.mean(shares) - 1)}
    lines = words_of(run(addresses))
    for rank, worker in enumerate(report["workers"]):
        facts = [worker[key] for key in ("rank", "address", "step", "device", "rows", "max_memory")]
        assert facts == [rank, addresses[rank], 2, "cpu", shares[rank], 2**30]
        assert worker["memory"] >= 4 * 2 * shares[rank]
        (line,) = [line for line in lines if addresses[rank] in line]
        assert line[3:7] + line[8:] == ["2", "cpu", "native", str(shares[rank]), "1.0GiB"]

    monkeypatch.delattr(RemoteShard, "digest")
    assert report_of(addresses, "--no-digest") == {**report, "digest": None}


def test_empty_workers_are_left_unopened(start_workers):
    addresses = start_workers(2).addresses
    run(addresses, "--id=5")
    workers = report_of(addresses)["workers"]
    assert [(worker["store"], worker["rows"]) for worker in workers] == [(None, 0)] * 2


def test_a_restarted_worker_and_a_dead_one_are_shown(start_workers):
    old, new = start_workers(2), start_workers(2)
    with zch.connect(old.addresses, TABLES) as store:
        train(store)
    mixed = [old.addresses[0], new.addresses[1]]
    report = report_of(mixed, status=1)
    assert [worker["step"] for worker in report["workers"]] == [2, 0]
    assert (report["step"], report["digest"], report["skew"]) == (2, None, {"steps": 2, "rows": 1})
    result = run(mixed, status=1)
    assert f"{new.addresses[1]} restarted" in result.stderr
    assert ["1", new.addresses[1], "unopened", "0"] in [line[:4] for line in words_of(result)]

    old.processes[0].kill()
    old.processes[0].wait()
    alive, dead = report_of(old.addresses, "--timeout=2", status=1)["workers"]
    assert (alive["rank"], alive["step"], alive["error"]) == (1, 2, None)
    assert (dead["address"], dead["step"]) == (old.addresses[0], None)
    assert old.addresses[0] in dead["error"]


def test_a_read_only_token_is_enough_and_torch_stays_out(start_workers, monkeypatch, tmp_path):
    train(zch.Store(TABLES)).save(tmp_path / "ckpt")
    (tmp_path / "token").write_text("the-reader-token-0123456789")
    with monkeypatch.context() as patch:
        patch.setenv("ZCH_TOKEN", "the-writer-token-0123456789")
        patch.setenv("ZCH_READ_TOKEN", (tmp_path / "token").read_text())
        (address,) = start_workers(1, checkpoint=tmp_path / "ckpt").addresses
    assert "token" in run(address, status=1).stderr
    for flag in ("--json", "--id=-1"):
        command = [Path(sys.executable).with_name("zch"), "inspect", address, flag]
        result = subprocess.run(
            [*command, f"--token-file={tmp_path / 'token'}"],
            env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
            capture_output=True,
            text=True,
        )
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0, result.stderr[-500:]
        assert "grpc" in imported
        assert "torch" not in imported
