"""The reports of `zch inspect`, as text for people."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any


def of_store(report: dict[str, Any]) -> str:
    facts = {key: report.get(key) for key in ("step", "clock", "seed", "world_size", "digest")}
    cells = [("table", "rows", "dim", "capacity", "optimizer")]
    for name, table in report["tables"].items():
        rows, capacity = as_count(table["rows"]), as_count(table["capacity"])
        optimizer = table["optimizer"].get("name", table["optimizer"]["kind"])
        dim = f"{table['dim']} {table.get('dtype', '')}".strip()
        cells.append((name, rows, dim, capacity, optimizer))
    tables = as_grid(cells) if report["tables"] else "no tables yet"
    if "workers" not in report:
        return f"{_facts(facts)}\n\n{tables}"
    facts["step skew"] = report["skew"]["steps"]
    facts["row skew"] = f"{report['skew']['rows']:.1%} (the fullest worker over the mean)"
    return f"{_facts(facts)}\n\n{tables}\n\n{_workers(report['workers'])}"


def _workers(workers: list[dict[str, Any]]) -> str:
    cells = [("rank", "address", "store", "step", "device", "backend", "rows", "memory", "limit")]
    for worker in workers:
        backends = sorted({table["backend"] for table in worker["tables"].values()})
        cells.append(
            (
                as_count(worker["rank"]),
                worker["address"],
                _store_of(worker),
                as_count(worker["step"]),
                worker["device"] or "-",
                "+".join(backends) or "-",
                as_count(worker["rows"]),
                as_size(worker["memory"]),
                as_size(worker["max_memory"]),
            )
        )
    return as_grid(cells)


def _store_of(worker: dict[str, Any]) -> str:
    for key, word in (("error", "error"), ("moved_to", "moved"), ("filling", "filling")):
        if worker[key]:
            return word
    return str(worker["store"] or "unopened")[:8]


def of_id(report: dict[str, Any]) -> str:
    owner, id_ = report["owner"], report["id"]
    facts = {
        "id": f"{id_} ({id_ % 2**64} unsigned)" if id_ < 0 else id_,
        "bucket": report["bucket"],
        "owner": f"rank {owner['rank']} of {report['world_size']}, "
        + (owner.get("address") or owner["file"]),
        "step": report["step"],
    }
    parts = [_facts(facts)]
    for name, record in report["records"].items():
        if record is None:
            parts.append(f"table {name}: no record")
            continue
        fields = {
            key: " ".join(map(str, value)) or None if isinstance(value, list) else value
            for key, value in record.items()
            if key != "pending"
        }
        note = " pending, below min_count" if record["pending"] else ""
        parts.append(f"table {name}:{note}\n{textwrap.indent(_facts(fields), '  ')}")
    return "\n\n".join(parts)


def _facts(facts: Mapping[str, Any]) -> str:
    known = {key: value for key, value in facts.items() if value is not None}
    return "\n".join(f"{key.replace('_', ' '):<12}{value}" for key, value in known.items())


def as_grid(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_count(number: int | None) -> str:
    return "-" if number is None else f"{number:,}"


def as_size(size: int | None) -> str:
    if size is None:
        return "-"
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 2**power:
            return f"{size / 2**power:.1f}{unit}"
    return f"{size}B"
