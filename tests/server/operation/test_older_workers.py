"""Workers that take no batches: clients ask for an upgrade, and the tools for one still work."""

import contextlib

import pytest
from click.testing import CliRunner
from gateway_support import gateway, lookup, refusal
from inspection_support import TABLES, report_of, train
from operation_helpers import worker
from processes import PATIENCE, free_ports, served_address, wait_until

import zch
from zch.cli.resize import resize

# On the wire, this is the first release's worker.
OLDER = """
from zch.shard.interface import ShardInfo
from zch_server import handlers, main

ShardInfo.takes_batches = property(lambda _: False, lambda *_: None)
bind = handlers.grpc.method_handlers_generic_handler
handlers.grpc.method_handlers_generic_handler = lambda service, methods: bind(
    service, {name: method for name, method in methods.items() if not name.endswith("Batch")}
)
main.main()
"""
UPGRADE = "upgrade the workers"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("older")
    train(zch.Store(TABLES)).save(path)
    return path


@contextlib.contextmanager
def older(*flags):
    with worker(*flags, program=("-c", OLDER)) as process:
        yield served_address(process)


def test_a_client_names_the_older_worker_and_opens_none():
    with (
        worker("--rank=0", "--world-size=2") as newer,
        older("--rank=1", "--world-size=2") as address,
    ):
        addresses = [served_address(newer), address]
        with pytest.raises(zch.InvalidInput, match=f"{address}.*{UPGRADE}"):
            zch.connect(addresses, TABLES)
        assert [each["store"] for each in report_of(addresses)["workers"]] == [None, None]


def test_a_gateway_says_so_at_its_start_or_else_to_its_callers(saved):
    port, feature = free_ports(1), {"table": "user", "ids": [1]}
    with gateway([f"127.0.0.1:{port}"]) as early:
        front = served_address(early)
        with (
            older(f"--port={port}", f"--checkpoint={saved}") as address,
            gateway([address]) as late,
        ):
            wait_until(lambda: UPGRADE in refusal(lookup, front, feature)[1])
            assert refusal(lookup, front, feature)[0] == "UNAVAILABLE"
            assert UPGRADE in late.communicate(timeout=PATIENCE)[1]
            assert late.returncode == 1


def test_inspect_and_resize_take_a_store_from_them(saved, start_workers):
    new = start_workers(2).addresses
    with older(f"--checkpoint={saved}") as address:
        assert report_of(address)["tables"]["user"]["rows"] == 101
        assert report_of(address, "--id=-1")["records"] == report_of(saved, "--id=-1")["records"]
        result = CliRunner().invoke(resize, [f"--from={address}", f"--to={','.join(new)}"])
        assert result.exit_code == 0, result.output
    with zch.connect(new) as store:
        assert store.digest() == zch.Store.load(saved).digest()


def test_inspect_finds_an_id_on_an_older_replica(saved):
    flags = f"--follow={saved}", "--serve-dtype=int8"
    with worker(*flags) as newer, older(*flags) as address:
        reports = [report_of(each, "--id=-1") for each in (served_address(newer), address)]
    assert reports[0]["records"]["user"]["weights"] and reports[0]["records"]["rare"] is None
    assert [(r["step"], r["records"]) for r in reports] == [(2, reports[0]["records"])] * 2
