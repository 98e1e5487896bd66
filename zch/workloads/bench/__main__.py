import importlib.util
import sys

import click
import torch

from zch import native
from zch.command import Command
from zch.shard.devices import place
from zch.workloads.bench.cases import CASES, NEED_TORCHREC, overhead_bytes
from zch.workloads.bench.operations import OPERATIONS
from zch.workloads.bench.timing import Workload


@click.command(cls=Command)
@click.argument("cases", nargs=-1, type=click.Choice([*CASES, "memory", *OPERATIONS]))
@click.option("--live-ids", type=click.IntRange(10**6, 10**9), default=Workload.live_ids)
@click.option("--device", default="cpu", help="For the case `backends`.")
def main(cases: tuple[str, ...], live_ids: int, device: str) -> None:
    """Time zch beside its peers on one thread, in millions of IDs a second: median (range)."""
    if NEED_TORCHREC & set(cases or CASES) and not importlib.util.find_spec("torchrec"):
        raise click.ClickException("the peers are not installed; run `make bench`")
    native.configure()
    native.core.set_thread_count(1)
    torch.set_num_threads(1)
    workload = Workload(live_ids, device=place(device, "torch").device)
    click.echo(f"{workload}, SIMD level {native.core.simd_name()}\n")
    if not cases or CASES.keys() & cases:
        click.echo("| Work | Beside | zch | Peer | Ratio |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        for work, peer, ours, theirs in case(workload) if name in (cases or CASES) else ():
            click.echo(
                f"| {work} | {peer} | {ours} | {theirs} | {ours.median / theirs.median:.2f}x |"
            )
    if "memory" in (cases or ["memory"]) and sys.platform == "linux":
        click.echo(f"\n{overhead_bytes(workload):.1f} bytes per ID beyond weights and state")
    for name, operation in OPERATIONS.items():
        for what, value in operation(workload) if name in (cases or OPERATIONS) else ():
            click.echo(f"{what}: {value}")


main()
