"""The examples, as a user runs them."""

import re
import runpy
import sys
from pathlib import Path

from trainer_support import torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def ending(output):
    (found,) = re.findall(r"step (\d+) digest (\w+)", output)
    return found


def test_one_process_learns_and_resumes(tmp_path, monkeypatch, capsys):
    def run(name, steps):
        monkeypatch.setattr(
            sys, "argv", ["", f"--checkpoint={tmp_path / name}", f"--steps={steps}"]
        )
        runpy.run_path(str(EXAMPLES / "single_process.py"), run_name="__main__")
        return capsys.readouterr().out

    unbroken = run("unbroken", 50)
    assert losses(unbroken)[40] < losses(unbroken)[0] / 2
    run("stopped", 30)
    resumed = run("stopped", 50)
    assert list(losses(resumed)) == [40]
    assert ending(resumed) == ending(unbroken)


def test_ddp_resumes_on_another_world_size_with_the_same_bits(tmp_path, start_workers):
    def run(name, steps, world_size):
        return torchrun(
            EXAMPLES / "ddp.py",
            f"--workers={','.join(start_workers(world_size).addresses)}",
            f"--checkpoint={tmp_path / name}",
            f"--steps={steps}",
            "--save-every=10",
        )

    unbroken = run("unbroken", 30, world_size=1)
    assert losses(unbroken)[30] < losses(unbroken)[10]
    run("stopped", 13, world_size=2)  # Three steps past its last save.
    resumed = run("stopped", 30, world_size=3)
    assert list(losses(resumed)) == [20, 30]
    assert ending(resumed) == ending(unbroken)
