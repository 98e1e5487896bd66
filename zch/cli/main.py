"""The `zch` command."""

import click

from zch.cli.bench import bench
from zch.cli.erase import erase
from zch.cli.gateway import gateway
from zch.cli.import_torchrec import import_torchrec
from zch.cli.inspect import inspect, verify
from zch.cli.plan import plan
from zch.cli.resize import resize
from zch.cli.serve import serve
from zch.cli.train import train


@click.group(
    "zch",
    commands=[train, plan, bench, serve, resize, gateway, inspect, verify, erase, import_torchrec],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="zch")
def main() -> None:
    """Zero-collision embedding tables that move between world sizes."""
