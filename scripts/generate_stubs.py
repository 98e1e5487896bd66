"""Writes zch/transport/grpc/*_pb2* from proto/, or with --check fails if they are out of date.

Run it through `make stubs`, which uses the oldest generator that we support: generated code
demands a grpcio and a protobuf at least as new as its generator.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "zch" / "transport" / "grpc"
# zch never calls a gateway, so it needs no client stub for one.
OUTPUTS = {"shard": ("python", "pyi", "grpc_python"), "gateway": ("python", "pyi")}


def generate() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as out:
        for name, kinds in OUTPUTS.items():
            outputs = [f"--{kind}_out={out}" for kind in kinds]
            protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs]
            subprocess.run([*protoc, f"zch/v1/{name}.proto"], cwd=ROOT, check=True)
        # protoc names the module after the .proto's path, but ours lives in zch.transport.grpc.
        return {
            path.name: path.read_text()
            .replace("from zch.v1 import", "from zch.transport.grpc import")
            .replace(f"'zch.v1.{path.stem}'", f"'zch.transport.grpc.{path.stem}'")
            for path in Path(out, "zch", "v1").iterdir()
        }


def main() -> None:
    for name, text in generate().items():
        path = TARGET / name
        if "--check" not in sys.argv:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} does not match proto/; run `make stubs`")


if __name__ == "__main__":
    main()
