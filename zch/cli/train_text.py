"""The report of `zch train`, for people."""

from collections.abc import Iterator, Mapping
from typing import Any

from zch.cli.inspect_text import as_size

_Report = Mapping[str, Any]


def as_text(report: _Report) -> str:
    about = _of_labels if "auc" in report else _of_retrieval
    summary, *quality = about(report)
    last = f"step {report['step']:,}, digest {report['digest']}"
    return "\n".join([summary, "", *_tables(report), "", *quality, "", last])


def _tables(report: _Report) -> Iterator[str]:
    for name, table in report["tables"].items():
        line = f"table {name}: {table['rows']:,} rows"
        if table.get("hit_rate") is not None:
            line += f", {as_size(table['spilled_bytes'])} on disk, hit rate {table['hit_rate']:.1%}"
        if hashing := report.get("hashing"):
            share = hashing["tables"][name]["collision_share"]
            line += f"; hashed into as many, {share:.1%} of its IDs would share a row"
        yield line


def _contenders(report: _Report) -> list[tuple[str, _Report]]:
    others = {"the hashing trick": "hashing", "popularity": "popularity"}
    return [("a row per ID", report), *((n, report[k]) for n, k in others.items() if k in report)]


def _of_labels(report: _Report) -> Iterator[str]:
    yield (
        f"{report['rows']:,} rows, {report['positives'] / report['rows']:.1%} positive: "
        f"{report['train_rows']:,} train {report['model']}, and {report['test_rows']:,} test it"
    )
    yield f"{'':<18} test AUC  log loss"
    for name, result in _contenders(report):
        yield f"{name:<18} {result['auc']:<9.4f} {result['log_loss']:.4f}"


def _of_retrieval(report: _Report) -> Iterator[str]:
    yield (
        f"{report['rows']:,} rows, {report['users']:,} users and {report['items']:,} items: "
        f"{report['train_rows']:,} events train {report['model']}, and the last of "
        f"{report['test_rows']:,} users test it"
    )
    yield (
        "Ranked among all items"
        + ", but for those that the user chose before" * report["skips_seen"]
    )
    yield f"{'':<18} test HR@10  NDCG@10  validation HR@10  NDCG@10"
    for name, test in _contenders(report):
        validation = test["validation"]
        yield (
            f"{name:<18} {test['hr@10']:>10.4f} {test['ndcg@10']:>8.4f} "
            f"{validation['hr@10']:>17.4f} {validation['ndcg@10']:>8.4f}"
        )
