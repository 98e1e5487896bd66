"""`zch serve`, and `zch inspect` on workers.

Workers inherit the launcher's stderr, so that pipe ends only when the last of them has.
"""

import json
import os
import signal
import socket
from pathlib import Path

import pytest
from processes import PATIENCE, free_ports, served_address
from service_helpers import SEED, TABLES, failure_of, port_of, running, train

import zch


def assert_ports_are_free(addresses):
    for address in addresses.split(","):
        socket.create_server(("127.0.0.1", port_of(address))).close()


def inspected(addresses, *flags):
    with running("zch", "inspect", addresses, *flags) as command:
        output, errors = command.communicate(timeout=PATIENCE)
    assert command.returncode == 0, errors
    return output


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -9)]
)
def test_no_worker_outlives_the_launcher(number, status):
    with running("zch", "serve", "--world-size=2", "--port=0") as launcher:
        addresses = served_address(launcher)
        launcher.send_signal(number)
        assert launcher.communicate(timeout=PATIENCE) == ("", "")
    assert launcher.returncode == status
    assert_ports_are_free(addresses)


def test_the_death_of_a_worker_stops_the_others():
    with running("zch", "serve", "--world-size=2", "--port=0") as launcher:
        addresses = served_address(launcher)
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children")
        if not children.exists():
            pytest.skip("this system does not list a process's children")
        os.kill(int(children.read_text().split()[1]), signal.SIGKILL)
        assert "ended with status -9" in failure_of(launcher)
    assert_ports_are_free(addresses)


def test_a_port_in_use_stops_the_others():
    port = free_ports(2)
    with (
        socket.create_server(("127.0.0.1", port + 1)),
        running("zch", "serve", "--world-size=2", f"--port={port}") as launcher,
    ):
        assert f"cannot listen on 127.0.0.1:{port + 1}" in failure_of(launcher)
    assert_ports_are_free(f"127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("flag", "words"), [("--world-size=7", "use 6 or 8"), ("--checkpoint=nowhere", "nowhere")]
)
def test_bad_settings_give_one_message(flag, words):
    with running("zch", "serve", "--world-size=2", "--port=0", flag) as launcher:
        assert words in failure_of(launcher)


def test_inspect_shows_the_store_and_leaves_empty_workers_empty():
    port = free_ports(2)
    # The variables of a torchrun around it must not move the ports.
    with running("zch", "serve", ZCH_PORT=port, ZCH_WORLD_SIZE=2, RANK=1, LOCAL_RANK=1) as launcher:
        addresses = served_address(launcher)
        assert addresses == f"127.0.0.1:{port},127.0.0.1:{port + 1}"
        assert "no tables yet" in inspected(addresses)
        with zch.connect(addresses, TABLES, seed=SEED) as store:
            train(store, range(2))
            report = json.loads(inspected(addresses, "--json"))
            assert (report["step"], report["world_size"]) == (2, 2)
            assert report["digest"] == store.digest()
            rows = {name: table["rows"] for name, table in report["tables"].items()}
            assert rows == {name: stats.rows for name, stats in store.stats().items()}
            train(store, [2])  # It is still the writer.
        launcher.terminate()
        launcher.communicate(timeout=PATIENCE)


def test_inspect_names_a_missing_or_silent_worker(shared_workers):
    with running("zch", "inspect", ",".join(shared_workers.addresses[:2])) as command:
        assert "ranks [2] are missing" in failure_of(command)
    silent = f"127.0.0.1:{free_ports(1)}"
    with running("zch", "inspect", silent, "--timeout=0.2") as command:
        assert silent in failure_of(command)
