"""The same run in this process, on workers, under torchrun, and in two halves."""

import json
import os
import signal
import subprocess
import sys
import tempfile

import pytest
from processes import free_ports
from training_support import COLUMNS, QUICK, invoke, report, write_log

from zch.tools import demo
from zch.tools.logs.events import LogSpec
from zch.tools.train.trainer import Trainer


@pytest.fixture(scope="module")
def unbroken(log):
    return report(log, "--epochs=2")


def test_a_run_that_resumes_on_other_workers_keeps_every_bit(
    log, unbroken, tmp_path, start_workers
):
    report(log, "--world-size=2", f"--save={tmp_path}")
    fleet = f"--connect={','.join(start_workers(3).addresses)}"
    assert report(log, fleet, "--epochs=2", f"--save={tmp_path}", "--resume") == unbroken
    with pytest.warns(RuntimeWarning, match="raise --epochs"):
        assert report(log, f"--resume={tmp_path}") == unbroken
    refused = invoke(log, fleet)
    assert (refused.exit_code, "pass --resume" in refused.output) == (1, True)


def test_resuming_on_another_log_trains_on(log, tmp_path):
    first = report(log, "--model=dlrm", f"--save={tmp_path / 'ckpt'}")
    later = report(write_log(tmp_path / "next.csv", seed=1), f"--resume={tmp_path / 'ckpt'}")
    assert (later["model"], later["step"]) == ("dlrm", 2 * first["step"])
    assert later["log_loss"] < first["log_loss"]


def test_sigterm_leaves_no_parsed_log_behind(log, tmp_path, monkeypatch):
    def terminate(*_):
        assert list(tmp_path.glob("zch-train-*"))
        assert callable(signal.getsignal(signal.SIGTERM))  # Or the signal would end pytest.
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(Trainer, "fit_epoch", terminate)
    assert invoke(log).exit_code == 128 + signal.SIGTERM
    assert not list(tmp_path.glob("zch-train-*"))


@pytest.mark.slow
def test_two_trainers_agree_with_one(log, unbroken):
    port = f"--master-port={free_ports(1)}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", port]
    command = [*torchrun, "-m", "zch", "train", log, *COLUMNS, *QUICK, "--epochs=2", "--json"]
    result = json.loads(subprocess.check_output([*command, "--compare-hashing"], timeout=200))
    assert (result["step"], result["tables"]) == (unbroken["step"], unbroken["tables"])
    assert result["log_loss"] == pytest.approx(unbroken["log_loss"], abs=1e-3)
    assert result["hashing"]["auc"] < result["auc"]


def test_the_demo_keeps_its_bits_and_beats_hashing(log, tmp_path):
    spec = LogSpec(log, ("user", "item"), label="liked")
    resharded, whole = demo.compare(spec, tmp_path / "ckpt", before=2, after=3)
    assert resharded["digest"] == whole["digest"]
    assert resharded["auc"] > whole["hashing"]["auc"] + 0.03
