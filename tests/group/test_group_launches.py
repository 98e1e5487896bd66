"""Real launches: under torchrun with a rank that is killed, and across two network namespaces."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from trainer_support import launched, torchrun

from zch.tools.bench import link
from zch.tools.bench.catalog import CASES

ELASTIC = Path(__file__).parents[2] / "examples" / "elastic.py"


def digest_in(output):
    (digest,) = re.findall(r"digest (\w+)", output)
    return digest


def starts_in(output):
    return [
        tuple(map(int, pair)) for pair in re.findall(r"(\d+) ranks begin after step (\d+)", output)
    ]


def test_a_job_that_loses_a_rank_resumes_with_the_same_bits(tmp_path):
    arguments = ["--steps=300", "--save-every=30"]
    unbroken = torchrun(ELASTIC, f"--checkpoint={tmp_path / 'unbroken'}", *arguments)
    with launched("--max-restarts=1", ELASTIC, f"--checkpoint={tmp_path}", *arguments) as job:
        output = job.stdout.readline() + job.stdout.readline()
        psutil.Process(job.pid).children()[-1].kill()
        output += job.stdout.read()
    first, (size, resumed_from) = starts_in(output)
    assert (first, size) == ((2, 0), 2) and 30 <= resumed_from < 300
    assert digest_in(output) == digest_in(unbroken)

    # A job with another number of ranks goes on from the same rows.
    output = torchrun("--nproc-per-node=3", ELASTIC, f"--checkpoint={tmp_path}", *arguments)
    assert starts_in(output) == [(3, 300)] and digest_in(output) == digest_in(unbroken)


ACROSS_NAMESPACES = """
import os, subprocess, sys
from zch.tools.bench import link

def start(rank):
    own = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": link.NEAR_HOST}
    own |= {"MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "zch"}
    return subprocess.Popen([sys.executable, *sys.argv[1:]], env=os.environ | own)

with link.far_side(1, 1) as far:
    ranks = [start(0), far.submit(start, 1).result()]
    try:
        assert len({os.readlink(f"/proc/{rank.pid}/ns/net") for rank in ranks}) == 2
        sys.exit(any([rank.wait(200) for rank in ranks]))
    finally:
        for rank in ranks:
            rank.kill()
"""


def test_ranks_in_two_network_namespaces(tmp_path):
    case = CASES["network"]
    if sys.platform != "linux" or (obstacle := case.obstacles[0](case.own)):
        pytest.skip("it needs Linux" if sys.platform != "linux" else obstacle)
    command = [*link.ISOLATED, sys.executable, "-c", ACROSS_NAMESPACES, ELASTIC, "--steps=40"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    apart = subprocess.check_output(
        [*command, f"--checkpoint={tmp_path / 'apart'}"], env=environment, text=True
    )
    together = torchrun(ELASTIC, "--steps=40", f"--checkpoint={tmp_path / 'together'}")
    assert digest_in(apart) == digest_in(together)
