"""SeaweedFS's S3 server on loopback, for the benchmark and the tests."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zch import optional
from zch.errors import ZchError

BUCKET = "zch"
_KEY, _SECRET = "test-key", "test-secret"
_PATIENCE_SECONDS = 90


def variables(endpoint: str) -> dict[str, str]:
    """With these, no library looks for a cloud or its credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def running() -> Iterator[tuple[str, Any]]:
    """Its endpoint, and an s3fs on it. It has the one bucket."""
    s3fs = optional.require("s3fs", "an S3 server's client", "run pip install 's3fs'")
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with tempfile.TemporaryDirectory() as folder:
        keys = {"accessKey": _KEY, "secretKey": _SECRET}
        user = {"name": "zch", "credentials": [keys], "actions": ["Admin"]}
        (users := Path(folder, "users.json")).write_text(json.dumps({"identities": [user]}))
        command = ["weed", "server", "-s3", f"-s3.config={users}", f"-dir={folder}"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        command += ["-master.telemetry=false", "-master.peers=none", "-volume.max=100"]
        command += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")]
        command += [f"-{name}={port}" for name, port in ports.items()]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet) as server:
            try:
                system = s3fs.S3FileSystem(
                    endpoint_url=endpoint, key=_KEY, secret=_SECRET, use_listings_cache=False
                )
                _await_bucket(server, ports["s3.port"], system)
                yield endpoint, system
            finally:
                server.kill()


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _await_bucket(server: "subprocess.Popen[bytes]", port: int, system: Any) -> None:
    end = time.monotonic() + _PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < end:
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            with contextlib.suppress(FileExistsError):
                system.mkdir(BUCKET)
            system.pipe_file(f"{BUCKET}/ready", b"yes" * 1000)
            return
        time.sleep(0.1)
    raise ZchError("SeaweedFS's server did not start")
