"""A worker counts and bounds a call alike, whether it comes as a batch or by name."""

import contextlib

import pytest
from operation_helpers import scrape, worker
from processes import free_ports, served_address, wait_until
from raw_client import RawBatchClient, RawClient, batch_of, code_of

import zch
from zch.transport.grpc import shard_pb2 as pb

TABLES = [zch.Table("tally", 2), zch.Table("other", 1)]
# A worker with bounds that a test can reach.
TIGHT = """
from zch_server import admission
from zch_server import main
admission.Bounds.of = lambda _: admission.Bounds(2**16, 2**20)
main.main()
"""


@pytest.fixture(scope="module")
def tight():
    port = free_ports(1)
    with worker(f"--metrics-port={port}", program=("-c", TIGHT)) as process:
        address = served_address(process)
        zch.connect(address, TABLES).close()
        yield address, port


@pytest.fixture(params=[RawClient, RawBatchClient])
def raw(request, tight):
    with contextlib.closing(request.param([tight[0]])) as client:
        client.claim()
        yield client


def method(raw, name):
    if isinstance(raw, RawBatchClient):
        return f"{name}Batch"
    return name


def test_both_forms_of_a_call_have_the_released_label(raw, tight):
    before = scrape(tight[1])
    raw.call(0, method(raw, "Measure"), iter(raw.next_step([-1])))
    step = raw.next_step([-1])
    raw.prepare(step)
    raw.commit(step)
    raw.call(0, method(raw, "Lookup"), raw.lookup_request(0, [-1, -2, -2]))
    expected = {("zch_calls_total", "OK", name): 1 for name in ("Measure", "Prepare", "Lookup")}
    expected |= {("zch_lookup_ids_total", "tally"): 3, ("zch_misses_total", "tally"): 2}
    after = scrape(tight[1])
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert not [key for key in after if "Batch" in str(key)]


@pytest.mark.parametrize("raw", [RawBatchClient], indirect=True)
def test_each_table_of_a_batch_gets_its_own_misses(raw, tight):
    step = raw.next_step([-1])
    raw.prepare(step)
    raw.commit(step)
    before, tables = scrape(tight[1]), [("other", 1, [-1, -2, -3]), ("tally", 2, [-1, -2])]
    for order in (tables, tables[::-1], tables):
        request = pb.BatchLookupRequest(header=raw.header(0), batch=batch_of(*order))
        raw.call(0, "LookupBatch", request)
    after = scrape(tight[1])
    keys = [(f"zch_{n}_total", t) for t in ("other", "tally") for n in ("lookup_ids", "misses")]
    assert [after[key] - before.get(key, 0) for key in keys] == [9, 9, 6, 3]


def test_the_bounds_count_each_byte_once(raw, tight):
    """An ID takes 9 bytes of a reply, and 20 of a step."""
    for count, code in [(7_200, "OK"), (7_300, "RESOURCE_EXHAUSTED")]:
        request = raw.lookup_request(0, range(count))
        assert code_of(raw.call, 0, method(raw, "Lookup"), request) == code
    for count, code in [(52_000, "OK"), (52_500, "RESOURCE_EXHAUSTED")]:
        assert code_of(raw.prepare, raw.next_step(range(count))) == code
    wait_until(lambda: scrape(tight[1])["zch_bytes_in_flight", "writes"] == 0)
