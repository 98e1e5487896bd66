"""What `zch inspect` shows of the workers on both sides of a resize."""

import contextlib
import threading

from inspection_support import TABLES, report_of, run, train, words_of

import zch
from zch.client.resize import resize
from zch.transport.grpc.transport import GrpcTransport


def check_absent(addresses, word, message):
    result = run(addresses, status=1)
    assert result.output.count(message) == result.stderr.count("\n") == 1
    (line,) = [line for line in words_of(result) if addresses[0] in line]
    assert (line[2], line[6]) == (word, "-")
    assert message in run(addresses, "--id=-1", status=1).stderr
    return report_of(addresses, status=1)


def test_workers_being_filled_and_moved_ones_say_so_once(start_workers):
    old, new, reports = start_workers(2).addresses, start_workers(1).addresses, []
    train(zch.connect(old, TABLES)).close()
    first = threading.Lock()

    def look(*_):
        if first.acquire(blocking=False):
            reports.append(check_absent(new, "filling", "zch resize is filling"))

    with (
        contextlib.closing(GrpcTransport(old, 30)) as source,
        contextlib.closing(GrpcTransport(new, 30)) as target,
    ):
        resize(source, target, 5.0, look)
    assert (reports[0]["step"], reports[0]["workers"][0]["filling"]) == (None, True)

    report = check_absent(old, "moved", f"moved to {new[0]}")
    assert (report["step"], report["tables"]["user"]["rows"]) == (2, None)
    assert [worker["moved_to"] for worker in report["workers"]] == [new] * 2
    assert report_of(new)["tables"]["user"]["rows"] == 101
