"""Checks docker/ without a container engine.

Other people's tools read each file, and must refuse a damaged copy of it. Then the CPU image's own
steps run in a temporary directory, and a client trains through its entry point.
"""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from dockerfile import Stage, read_stages

import zch

ROOT = Path(__file__).resolve().parent.parent
DOCKER = ROOT / "docker"
TOOLS = ROOT / ".venv-docker" / "bin"
# These would change this machine. Its own compiler and user stand in for them.
SYSTEM_STEPS = ("apt-get ", "useradd ")


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(complaint)


def compose_command() -> list[str]:
    if found := shutil.which("docker-compose"):
        return [found]
    if shutil.which("docker"):
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True)
        if plugin.returncode == 0:
            return ["docker", "compose"]
    sys.exit("install Docker Compose, which needs no engine for this; .ci/run shows one way")


def check_file(home: Path, name: str, command: list[str], good: str, bad: str) -> None:
    """Runs `command`, with the file in place of {}, then again with `good` changed to `bad`."""
    environment = {**os.environ, "ZCH_TOKEN": "unused", "CHECKPOINTS": str(home)}

    def run(path: Path, quiet: bool) -> int:
        call = [word.format(path) for word in command]
        return subprocess.run(call, env=environment, capture_output=quiet, timeout=300).returncode

    text, tool = (DOCKER / name).read_text(), Path(command[0]).name
    require(run(DOCKER / name, quiet=False) == 0, f"{tool} refuses docker/{name}")
    (home / name).write_text(text.replace(good, bad, 1))
    require(run(home / name, quiet=True) != 0, f"{tool} accepts {bad!r} for {good!r} in {name}")
    print(f"{tool} accepts docker/{name}, and refuses it with {bad!r}", flush=True)


def check_files(home: Path) -> None:
    # The slow checks would ask a registry about the base images.
    lint = [str(TOOLS / "tally"), "lint", "--slow-checks=off", f"--config={DOCKER}/tally.toml"]
    for name in ("Dockerfile.cpu", "Dockerfile.cuda"):
        check_file(home, name, [*lint, "{}"], "USER 10001", "USER root")
    compose = [*compose_command(), "--file", "{}", "config", "--quiet"]
    check_file(home, "compose.yaml", compose, "device_ids", "device_id")
    for version in ("1.28", "1.37"):
        schema = [str(TOOLS / "kubernetes-validate"), "--strict", "--quiet", "-k", version, "{}"]
        check_file(home, "kubernetes.yaml", schema, "livenessProbe", "livelinessProbe")


def copy(source: Path, target: Path, ignore: tuple[str, ...] = ()) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        patterns = shutil.ignore_patterns(*ignore)
        shutil.copytree(source, target, symlinks=True, ignore=patterns, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def make_context(context: Path) -> None:
    """What .dockerignore lets through. It ignores everything, then lists the exceptions."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    everything, *rules = [line for line in lines if line and not line.startswith("#")]
    understood = everything == "*" and all(rule.startswith(("!", "**/")) for rule in rules)
    require(understood, "teach this script the new rule in .dockerignore")
    ignore = tuple(rule[3:] for rule in rules if rule.startswith("**/"))
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        copy(ROOT / name, context / name, ignore)


class Image:
    """A Dockerfile's last stage, built under a directory that stands for `/`."""

    def __init__(self, dockerfile: Path, home: Path) -> None:
        self.home, self.root = home, home / "root"
        make_context(home / "context")
        # Like the base image's, this `python` has none of our packages.
        (home / "base").mkdir()
        (home / "base" / "python").symlink_to(Path(sys.executable).resolve())
        *builders, self.stage = read_stages(dockerfile)
        for stage in builders:
            self.build(stage)
            self.root.rename(home / f"stage-{stage.name}")
        self.build(self.stage)

    def rooted(self, text: str) -> str:
        return re.sub(r"(?<![\w/])/(?=opt/|src\b)", f"{self.root}/", text)

    def environment(self, stage: Stage) -> dict[str, str]:
        outer = {k: v for k, v in os.environ.items() if not k.startswith(("ZCH_", "PYTHON"))}
        path = f"{self.home / 'base'}:{os.defpath}"
        own = {k: self.rooted(v).replace("$PATH", path) for k, v in stage.environment.items()}
        return {**outer, "PATH": path, "PIP_QUIET": "1", **own}

    def build(self, stage: Stage) -> None:
        directory = self.root
        directory.mkdir()
        for word, text in stage.steps:
            if word == "WORKDIR":
                directory = Path(self.rooted(text))
                require(directory.is_relative_to(self.root), f"{text} is outside /opt and /src")
                directory.mkdir(parents=True)
            elif word == "COPY":
                self.copy_in(shlex.split(text), directory)
            elif word == "RUN" and not text.startswith(SYSTEM_STEPS):
                print("RUN", " ".join(text.split()), flush=True)
                shell = ["/bin/sh", "-c", self.rooted(text)]
                subprocess.run(shell, cwd=directory, env=self.environment(stage), check=True)
            elif word not in ("RUN", "ENV", "USER", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT"):
                sys.exit(f"teach this script the instruction {word}")

    def copy_in(self, words: list[str], directory: Path) -> None:
        origin = self.home / "context"
        if words[0].startswith("--from="):
            origin = self.home / f"stage-{words.pop(0).partition('=')[2]}"
        *names, destination = words
        target = directory / self.rooted(destination)
        require(target.is_relative_to(self.root), f"{destination} is outside /opt and /src")
        for source in (origin / name.lstrip("/") for name in names):
            into = destination.endswith("/") and source.is_file()
            copy(source, target / source.name if into else target)


def train(store: zch.Store) -> str:
    store.update({"item": (torch.arange(-50, 50), torch.ones(100, 8))})
    return store.digest()


def check_cpu_image(home: Path) -> None:
    image = Image(DOCKER / "Dockerfile.cpu", home)
    os.environ["ZCH_TOKEN"] = token = secrets.token_hex()
    environment = image.environment(image.stage)
    environment |= {"ZCH_HOST": "127.0.0.1", "ZCH_PORT": "0", "ZCH_TOKEN": token}

    def succeeds(*command: str) -> bool:
        call = list(map(image.rooted, command))
        done = subprocess.run(call, cwd=image.root, env=environment, capture_output=True)
        return done.returncode == 0

    require(succeeds("python", "-c", "import zch_server"), "the CPU image cannot import zch_server")
    require(not succeeds("python", "-c", "import torch"), "the CPU image holds torch")
    tables = [zch.Table("item", dim=8)]
    with subprocess.Popen(
        image.stage.entry_point, cwd=image.root, env=environment, stdout=subprocess.PIPE, text=True
    ) as worker:
        try:
            line = worker.stdout.readline()
            require(" is serving on " in line, f"the entry point did not start: {line!r}")
            address = line.split()[-1]
            environment["ZCH_PORT"] = address.rpartition(":")[2]
            require(succeeds(*image.stage.health_check), "the health check fails")
            with zch.connect([address], tables) as served, zch.Store(tables) as embedded:
                require(train(served) == train(embedded), "the image's worker gives other bits")
                served.save(home / "checkpoint")
        finally:
            worker.terminate()
    require(worker.returncode == 0, f"SIGTERM ended the worker with status {worker.returncode}")
    require(not succeeds(*image.stage.health_check), "the health check passes with no worker")
    for tool in (["zch-reshard", "--to-world-size=2"], ["zch", "verify"]):
        require(succeeds(*tool, str(home / "checkpoint")), f"{tool[0]} fails in the CPU image")
    size = sum(p.lstat().st_size for p in image.root.rglob("*") if not p.is_dir())
    print(f"the CPU image's steps install {size / 1e6:.0f} MB without torch, and its worker trains")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        check_files(Path(directory))
        check_cpu_image(Path(directory))
