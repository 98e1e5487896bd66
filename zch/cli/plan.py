"""The `zch plan` command."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from zch import limits
from zch.checkpoint import series
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import MANIFEST
from zch.cli.common import ByteSize, network_options, plain_warnings
from zch.cli.inspect_text import as_count, as_grid, as_size
from zch.cli.log_options import log_options
from zch.core.declarations import name_of
from zch.engine.placement import BACKENDS
from zch.tables import DTYPES, Dtype
from zch.tools.command import Command
from zch.tools.logs.events import LogSpec
from zch.tools.options import OPTIMIZERS
from zch.tools.plan import declared, fitting, observed
from zch.tools.plan.demand import Demand
from zch.tools.plan.spilling import Spill
from zch.tools.plan.step_time import LIMITS, USUAL_NETWORK, Network
from zch.tools.progress import progress_bar

# The other flags describe a log.
_FOR_EVERY_SOURCE = {
    "sources",
    "memory",
    "device",
    "backend",
    "host_memory",
    "spill",
    "batch_size",
    "trainers",
    "gbits",
    "round_trip_ms",
    "as_json",
}
_GPU_NOTE = "The figures for GPU workers are calculations that have not been checked on a GPU."


@click.command("plan", cls=Command)
@click.argument("sources", metavar="SOURCE...", type=click.Path(), nargs=-1, required=True)
@click.option(
    "--memory",
    type=ByteSize(),
    required=True,
    help="What one worker has on its device, as in 64GiB.",
)
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="Where the rows live."
)
@click.option("--backend", type=click.Choice(BACKENDS), help="With cuda: the workers' own.")
@click.option("--host-memory", type=ByteSize(), help="With cuda: what one worker has on its host.")
@click.option("--spill", is_flag=True, help="Plan for workers with --spill.")
@click.option(
    "--batch-size",
    type=click.IntRange(1, limits.MAX_IDS_PER_CALL),
    default=4096,
    help="Examples per trainer and step. Each has one ID of each table, unless SOURCE says more.",
)
@click.option(
    "--trainers",
    type=click.IntRange(1, limits.MAX_TRAINERS),
    default=1,
    help="How many take each step together.",
)
@network_options(USUAL_NETWORK)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--dim", type=click.IntRange(1, limits.MAX_DIM), default=64, help="The dim of a log's tables."
)
@click.option(
    "--optimizer",
    type=click.Choice(list(OPTIMIZERS), case_sensitive=False),
    default="rowwise-adagrad",
    help="The optimizer of a log's tables.",
)
@click.option(
    "--dtype", type=click.Choice(DTYPES), default="float32", help="That of a log's tables."
)
@log_options
def plan(
    sources: tuple[str, ...],
    memory: int,
    device: str,
    backend: str | None,
    host_memory: int | None,
    spill: bool,
    batch_size: int,
    trainers: int,
    gbits: float,
    round_trip_ms: float,
    as_json: bool,
    dim: int,
    optimizer: str,
    dtype: Dtype,
    log_spec: Callable[..., LogSpec],
) -> None:
    """Estimate what each world size costs, and recommend the smallest that fits.

    SOURCE is a .toml file of tables, a checkpoint, or a log whose columns --ids names. A log may
    be several files, a glob or a folder of parts. If no world size fits, the exit status is 1.
    """
    if host_memory is not None and device != "cuda":
        raise click.UsageError(
            "--host-memory is for --device cuda; on a CPU, --memory is the host's"
        )
    if backend not in (None, "native") and device != "cuda":
        raise click.UsageError("on a CPU, only the native backend is planned; give --device cuda")
    if spill and device == "cuda" and backend != "native":
        raise click.UsageError("only the native backend spills; give --backend native")
    source, is_alone = Path(sources[0]), len(sources) == 1
    if not os.path.lexists(source) and not _is_given("ids"):
        raise click.BadParameter(f"{sources[0]!r} does not exist", param_hint="SOURCE")
    if source.name == MANIFEST:
        source = source.parent
    if is_alone and _is_checkpoint(source):
        _refuse_log_flags("a checkpoint")
        demands = observed.from_checkpoint(source, batch_size)
    elif is_alone and source.name.lower().removesuffix(".txt").endswith(".toml"):
        # Notepad appends .txt.
        _refuse_log_flags("a TOML file")
        demands = declared.from_toml(source, batch_size)
    else:
        from zch.tools.logs.reading import read_log

        if os.path.isdir(source) and not _is_given("ids"):
            raise click.UsageError(
                f"{source} has no {MANIFEST}; if it holds a log's parts, name their columns of "
                "IDs, as in --ids user,item"
            )
        plain_warnings()
        spec = log_spec(*sources)
        with progress_bar("counting") as progress:
            log = read_log(spec, progress)
            demands = observed.from_events(log, dim, OPTIMIZERS[optimizer](), batch_size, dtype)
    network = Network(gbits, round_trip_ms)
    setup = fitting.Setup(memory, device, host_memory, trainers, network, backend, spill)
    report = _report(demands, setup)
    click.echo(json.dumps(report, indent=2) if as_json else _as_text(report))
    if report["recommended"] is None:
        raise click.ClickException(_why_none_fits(report["world_sizes"][-1], memory))


def _is_checkpoint(path: Path) -> bool:
    """Or a folder of kept saves. Any other folder is a log's parts."""
    return os.path.isdir(path) and os.path.exists(series.newest(path, LOCAL) / MANIFEST)


def _is_given(flag: str) -> bool:
    source = click.get_current_context().get_parameter_source(flag)
    return source == click.core.ParameterSource.COMMANDLINE


def _refuse_log_flags(kind: str) -> None:
    for flag in click.get_current_context().command.params:
        if _is_given(flag.name or "") and flag.name not in _FOR_EVERY_SOURCE:
            raise click.UsageError(
                f"{flag.opts[0]} is for a log, and SOURCE is {kind}; leave it out"
            )


def _report(demands: Sequence[Demand], setup: fitting.Setup) -> dict[str, Any]:
    estimates = fitting.estimates(demands, setup)
    names: dict[type, str] = {kind: name for name, kind in OPTIMIZERS.items()}
    return {
        "recommended": next((e.world_size for e in estimates if e.obstacle is None), None),
        "device": setup.device,
        "max_memory": setup.max_memory,
        "tables": {
            demand.table.name: {
                **demand.size._asdict(),
                "estimated": demand.estimated,
                "dim": demand.table.dim,
                "optimizer": names.get(
                    type(optimizer := demand.table.optimizer), name_of(optimizer)
                ),
                "ids_per_step": demand.ids_per_step,
            }
            for demand in demands
        },
        "world_sizes": [
            {
                "world_size": e.world_size,
                "host_memory": {"total": sum(e.host), **e.host._asdict()},
                "device_memory": e.device and {"total": sum(e.device), **e.device._asdict()},
                "checkpoint": e.checkpoint,
                "traffic_per_step": e.traffic,
                "step_seconds": e.step.seconds,
                "step_limit": e.step.limit,
                "obstacle": e.obstacle,
                **({"spill": _spill_report(e.spill, e.step.seconds)} if e.spill else {}),
            }
            for e in estimates
        ],
    }


def _spill_report(spill: Spill, step_seconds: float) -> dict[str, Any]:
    """The rates are those at which the disk takes as long as the rest of the step."""
    return {
        **spill._asdict(),
        "transfers_per_second": round(spill.transfers_per_step / step_seconds),
        "worst_transfers_per_second": round(spill.worst_transfers_per_step / step_seconds),
    }


def _spill_text(spill: dict[str, Any], where: str) -> list[str]:
    if spill["cached_share"] == 1:
        return ["All its rows fit, so it has no need to spill."]
    return [
        f"It spills {as_size(spill['spilled_bytes'])} to {where}, and caches "
        f"{spill['cached_share']:.0%} of its rows.",
        f"With Zipf's skew, at best {spill['hit_rate']:.0%} of a step's distinct IDs are in the "
        f"cache, and the others take {spill['transfers_per_step']:,} random reads and writes.",
        f"At {spill['transfers_per_second']:,} a second, those double the time of a step; with no "
        f"skew it takes {spill['worst_transfers_per_second']:,} a second.",
    ]


def _as_text(report: dict[str, Any]) -> str:
    tables = [("table", "rows", "pending", "dim", "optimizer", "IDs/step")]
    for name, table in report["tables"].items():
        rows = "about " * table["estimated"] + as_count(table["rows"])
        pending, per_step = as_count(table["pending"]), as_count(table["ids_per_step"])
        tables.append((name, rows, pending, str(table["dim"]), table["optimizer"], per_step))
    places = ["host/worker", "GPU/worker"] if report["device"] == "cuda" else ["host/worker"]
    sizes = [["world size", *places, "checkpoint", "traffic/step", "time/step", "fits"]]
    ending = []
    for line in report["world_sizes"]:
        host, device = line["host_memory"], line["device_memory"]
        figures = [memory["total"] for memory in (host, device) if memory]
        figures += [line["checkpoint"], line["traffic_per_step"]]
        took = f"{line['step_seconds'] * 1e3:,.0f} ms"
        fits = f"no: {fitting.OBSTACLES[line['obstacle']]}" if line["obstacle"] else "yes"
        sizes.append([str(line["world_size"]), *map(as_size, figures), took, fits])
        if line["world_size"] == report["recommended"]:
            ending.append(f"Recommended: world size {line['world_size']}. Its fullest worker holds")
            ending.append(f"  on the host: {_parts(host)}")
            ending += [f"  on the GPU: {_parts(device)}"] if device else []
            ending.append(
                f"The default --max-memory limits its tables to {as_size(report['max_memory'])}."
            )
            ending.append(
                f"By calculation, a lookup and an update over the network take {took}, limited by "
                f"{LIMITS[line['step_limit']]}."
            )
            if "spill" in line:
                ending += _spill_text(line["spill"], "the host" if device else "disk")
    ending += [_GPU_NOTE] if report["device"] == "cuda" else []
    return "\n\n".join(filter(None, [as_grid(tables), as_grid(sizes), "\n".join(ending)]))


def _parts(memory: dict[str, int]) -> str:
    return ", ".join(
        f"{key} {as_size(size)}" for key, size in memory.items() if size and key != "total"
    )


def _why_none_fits(largest: dict[str, Any], memory: int) -> str:
    needs = f"{as_size(largest['host_memory']['total'])} on the host"
    if device := largest["device_memory"]:
        needs += f" and {as_size(device['total'])} on the GPU"
    return (
        f"no world size fits ({fitting.OBSTACLES[largest['obstacle']]}). Even one of "
        f"{largest['world_size']} workers needs {needs}, and --memory is {as_size(memory)}. Give "
        "each more, or use a capacity, a smaller dim, an optimizer with less state or smaller steps"
    )
