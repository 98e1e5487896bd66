"""Checkpoints in a real S3 server on loopback, behind a proxy that can fail."""

import dataclasses
import http.client
import http.server
import multiprocessing
import os
import secrets
import shutil
import signal
import threading
import time

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from golden_runs import Run
from life_cycle import TABLES, life_cycle, train

import zch
from zch.checkpoint import objects
from zch.checkpoint.commit import drafting
from zch.checkpoint.places import location
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.reshard import reshard
from zch.cli.main import main
from zch.tools.bench import s3_server


class Proxy(http.server.BaseHTTPRequestHandler):
    """`meddle(request)` may give a status to answer with. A negative one is for a lost reply."""

    protocol_version = "HTTP/1.1"

    def forward(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, data = server.meddle(self), [], b"<Error><Code>SlowDown</Code></Error>"
        if not status or status < 0:
            upstream = http.client.HTTPConnection(server.upstream)
            own = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, own)
            reply = upstream.getresponse()
            if not status:
                status, headers, data = reply.status, reply.getheaders(), reply.read()
            upstream.close()
        server.seen.append((self.command, self.path, len(data)))
        self.send_response_only(abs(status))
        for name, value in headers:
            if name != "Transfer-Encoding" and (name != "Content-Length" or self.command == "HEAD"):
                self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("ZCH_REQUIRE_S3") else pytest.skip)("no SeaweedFS")
    with s3_server.running() as running:
        yield running


@pytest.fixture
def url(server, monkeypatch):
    for name, value in s3_server.variables(server[0]).items():
        monkeypatch.setenv(name, value)
    objects._of_process.cache_clear()
    yield f"s3://{s3_server.BUCKET}/{secrets.token_hex(4)}/a run"
    objects._of_process.cache_clear()


@pytest.fixture
def proxy(server, url, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.upstream, proxy.seen = server[0].removeprefix("http://"), []
        proxy.meddle = lambda request: None
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy
        proxy.shutdown()


def trained(seed=0, **options):
    train(store := zch.Store(TABLES, **options), Run(seed, "cpu"))
    return store


def shard_objects(server, url):
    return [name for name in server[1].find(url) if "/shard-" in name]


def test_a_whole_life_embedded_and_on_workers(url, start_workers, tmp_path, recwarn):
    expected = life_cycle(zch.Store(TABLES), tmp_path)
    assert life_cycle(zch.Store(TABLES, world_size=2), f"{url}/embedded") == expected
    with zch.connect(
        start_workers(2, [f"--checkpoint-root={url}/root"]).addresses, TABLES
    ) as store:
        assert life_cycle(store, f"{url}/root/run") == expected
        assert not [warning for warning in recwarn if "streamed" in str(warning.message)]
        with pytest.warns(RuntimeWarning, match="not found under .* streamed"):
            store.save(f"{url}/rooted")


def on_a_group(url, environment):
    os.environ |= environment
    with zch.Store(TABLES, group=torch.distributed.group.WORLD, timeout=60) as store:
        return life_cycle(store, url, torch.distributed.get_rank())


def test_a_whole_life_on_a_group(url, server, on_ranks, tmp_path):
    variables = s3_server.variables(server[0])
    assert on_ranks(2, on_a_group, url, variables) == on_ranks(2, on_a_group, tmp_path, variables)


def test_the_commands_workers_and_replicas(url, server, start_workers, tmp_path):
    (store := trained()).save(tmp_path, extra="kept")
    reshard(tmp_path, 4, url)
    reshard(url, 2)
    for command in ("verify", "inspect"):
        assert store.digest() in CliRunner().invoke(main, [command, url]).output
    assert zch.load_extra(url) == "kept"
    with zch.connect(start_workers(1, [f"--checkpoint={url}"]).addresses) as served:
        assert served.digest() == store.digest()
    with zch.connect(start_workers(1, [f"--follow={url}"]).addresses) as replica:
        train(store, Run(1, "cpu"))
        store.save(url, delta=True)
        while replica.step < store.step:
            time.sleep(0.2)
        assert all(map(torch.equal, replica.export("user"), store.export("user")))
    erased = CliRunner().invoke(main, ["erase", url, "--table=user", "--ids-file=-"], input="-5")
    assert "removed 1 rows" in erased.output and len(shard_objects(server, url)) == 1


def test_a_second_writer_gets_an_error(url, server):
    first = trained()
    for _ in range(2):  # With no checkpoint there, and with one.
        with drafting(location(url)) as slow:
            train(first, Run(2, "cpu"))
            first.save(url)
            with open_checkpoint(url) as saved:
                late = dataclasses.replace(saved.manifest, extra=slow.write_extra(b"not to stay"))
            with pytest.raises(zch.CheckpointError, match="another writer has saved"):
                slow.publish(late)
        assert zch.Store.load(url).digest() == first.digest()
    assert not [name for name in server[1].find(url) if "extra" in name]


def test_a_reader_fetches_only_its_buckets(url, proxy):
    store, ids = zch.Store([zch.Table("t", 64)]), np.arange(40_000)
    store.update({"t": (ids, np.ones((ids.size, 64), "f4"))})
    store.save(url)
    proxy.seen.clear()
    with open_checkpoint(url) as checkpoint:
        rows = sum(chunk.ids.size for chunk in checkpoint.chunks(range(96, 192)))
    assert 4000 < rows < 6000 and sum(size for *_, size in proxy.seen) < 1.2 * rows * 292 + 200_000


@pytest.mark.parametrize("status", [503, 500, -500])
def test_each_request_may_fail_once(status, url, proxy):
    failed = set()

    def meddle(request):
        if (key := (request.command, request.path)) not in failed:
            failed.add(key)
            return status

    proxy.meddle = meddle
    (store := trained()).save(url)
    assert zch.Store.load(url).digest() == store.digest()


def save_in_a_child(url, endpoint):
    # A fork server has the environment of whichever test started it.
    os.environ |= s3_server.variables(endpoint)
    objects._PART_BYTES = 5 * 2**20
    store, ids = zch.Store([zch.Table("t", 64)]), np.arange(40_000)
    store.update({"t": (ids, np.ones((ids.size, 64), "f4"))})
    store.save(url)


def test_a_kill_at_each_write_leaves_the_old_checkpoint_or_the_new(url, server, proxy):
    old, steps = zch.Store([zch.Table("t", 64)]), []
    context, endpoint = multiprocessing.get_context("forkserver"), os.environ["AWS_ENDPOINT_URL"]
    context.set_forkserver_preload(["zch.store", "s3fs", __name__])
    for fatal in range(100):
        old.save(url)
        child, writes = context.Process(target=save_in_a_child, args=[url, endpoint]), []

        def meddle(request, child=child, writes=writes, fatal=fatal):
            if request.command not in ("GET", "HEAD"):
                writes.append(request.path)
                if len(writes) == fatal + 1:
                    os.kill(child.pid, signal.SIGKILL)

        proxy.meddle = meddle
        child.start()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        proxy.meddle = lambda request: None
        time.sleep(0.2)  # Its last request goes on without it.
        steps.append(zch.Store.load(url).step)
        if child.exitcode == 0:
            break
    assert steps == sorted(steps) and set(steps) == {0, 1} and len(steps) > 6
    old.save(url)
    assert len(shard_objects(server, url)) == 2  # The last that was replaced waits for its readers.
    assert server[1].list_multipart_uploads(s3_server.BUCKET) == []


def test_a_listing_of_several_pages(url, server):
    server[1].pipe({f"{url}/0-{number}": b"" for number in range(1100)})
    for _ in range(2):
        (store := trained()).save(url, keep=1)
    assert len(shard_objects(server, url)) == 1 and zch.Store.load(url).digest() == store.digest()


def test_errors_name_the_cause_and_no_secret(url, monkeypatch):
    with pytest.raises(zch.CheckpointError, match="there is no directory s3://zch/"):
        zch.Store.load(url)
    for bad in ("s3://key:hunter2@bucket/run", "s3://bucket/run?signature=hunter2"):
        with pytest.raises(zch.InvalidInput, match="in the environment") as caught:
            trained().save(bad)
        assert "hunter2" not in str(caught.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    objects._of_process.cache_clear()
    with pytest.raises(zch.CheckpointError, match="the credentials") as caught:
        trained().save(url)
    assert "hunter2" not in str(caught.value)


def test_the_benchmark(url):
    from bench_support import measure

    (result,) = measure("save-s3")
    assert result.ratio > 0
