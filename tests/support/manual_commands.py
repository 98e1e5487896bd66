"""zch's commands, and which of the manual's commands are not run."""

import re
import shlex

import click
from zch_server.main import main as server_main

from zch.cli.main import main as zch_main
from zch.cli.reshard import main as reshard_main

PROGRAMS = {"zch": zch_main, "zch-reshard": reshard_main, "zch-server": server_main}
COMMANDS = {f"zch {name}": command for name, command in zch_main.commands.items()}
COMMANDS |= {name: program for name, program in PROGRAMS.items() if name != "zch"}

# By how they begin. Every other command is run.
NOT_RUN = {
    "pip install": "It needs a registry. `make check-resolution` resolves it.",
    "make": "It installs packages, or runs these very tests.",
    "docker": "It needs a container engine. See `make check-docker`.",
    "export ZCH_TOKEN=": "It only sets variables for Compose.",
    "kubectl": "It needs a cluster. See `make check-docker`.",
    "torchrun --nproc-per-node gpu": "It needs GPUs. tests/deployment runs it on the CPU.",
    "grpcurl": "It may be missing. tests/serving runs these lines from the page.",
    "zch train beauty.csv": "It needs that log, and takes minutes.",
    "zch bench": "It is slow, and tests time nothing.",
}


def plain(command):
    """Without quotes, or the variables that are set before it."""
    return re.sub(r"^([A-Z_]+=\S* )+", "", " ".join(shlex.split(command)))


def is_run(command):
    return not plain(command).startswith(tuple(NOT_RUN))


def own_part(command):
    """The name of the zch command that this one is or launches, and its arguments; or None."""
    words = shlex.split(command)
    if not plain(command).startswith((*PROGRAMS, "torchrun")):
        return None
    for at, word in enumerate(words):
        if word in PROGRAMS:
            end = at + 1 + (word == "zch")
            return " ".join(words[at:end]), words[end:]
    return None


def parse(name, arguments):
    """The values of the flags, from the real command's parser. Nothing is run."""
    command, arguments = COMMANDS[name], list(arguments)
    if isinstance(command, click.Group):
        name, command, arguments = command.resolve_command(click.Context(command), arguments)
    return command.make_context(name, arguments).params
