"""torchrun gives every worker the same flags, and they sort out their ranks and ports."""

import psutil
import pytest
from deployment_support import (
    TABLES,
    clean_environment,
    embedded_digest,
    free_ports,
    running,
    train,
)

import zch


@pytest.mark.slow
def test_torchrun_starts_one_worker_per_local_rank():
    rendezvous, *ports = free_ports(3)
    command = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={rendezvous}", "--no-python", "zch-server", f"--port={ports[0]}"]
    addresses = [f"127.0.0.1:{port}" for port in ports]
    with running(command, clean_environment()) as launcher:
        # The workers share a pipe, so their lines may run together.
        output = launcher.stdout.readline() + launcher.stdout.readline()
        for rank, address in enumerate(addresses):
            assert f"worker {rank} of 2 is serving on {address}" in output
        workers = psutil.Process(launcher.pid).children()
        with zch.connect(addresses, TABLES) as store:
            assert train(store, 3) == embedded_digest(3)
    assert len(workers) == 2
    assert psutil.wait_procs(workers, timeout=30)[1] == []
