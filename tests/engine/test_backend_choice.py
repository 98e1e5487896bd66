"""Which backend serves a table, in how many calls, and what is said when none can."""

import importlib.metadata
import subprocess
import sys

import pytest
import torch
from backend_runs import FUSED, OTHERS, run

import zch
from zch.engine import placement


@pytest.fixture
def fbgemm_calls(monkeypatch):
    pytest.importorskip("fbgemm_gpu")
    from zch.engine.tensor.fbgemm_segment import SplitTableBatchedEmbeddingBagsCodegen as Op

    calls, forward = [], Op.forward
    monkeypatch.setattr(Op, "forward", lambda op, *a: calls.append(len(a[0])) or forward(op, *a))
    return calls


def test_compatible_tables_take_one_call_of_distinct_ids(fbgemm_calls, device):
    tables = [zch.Table(f"t{number}", 8) for number in range(26)]
    store, ids = zch.Store(tables, backend="fbgemm", device=device), torch.arange(100) % 10
    fbgemm_calls.clear()  # Of the trial step.
    store.update({table.name: (ids, torch.ones(100, 8)) for table in tables})
    store.lookup({table.name: ids for table in tables})
    assert fbgemm_calls == [260, 260]


def test_the_choice_is_per_table(fbgemm_calls, device, monkeypatch):
    native = zch.Store(FUSED + OTHERS)
    if device == "cpu":  # Only a GPU chooses by itself.
        monkeypatch.setattr("zch.opening.place", lambda *_: placement.Placement("cpu", "auto"))
    store = zch.Store(FUSED + OTHERS, device=device)
    fbgemm_calls.clear()
    expected = {t.name: "fbgemm" if t in FUSED else "torch" for t in FUSED + OTHERS}
    assert {name: stats.backend for name, stats in store.stats().items()} == expected
    torch.testing.assert_close(run(store, range(2)), run(native, range(2)))
    assert fbgemm_calls


@pytest.mark.parametrize("table", [*OTHERS, zch.Table("wide", 2052)], ids=lambda table: table.name)
def test_fbgemm_refuses_what_it_would_not_serve_exactly(table, tmp_path):
    pytest.importorskip("fbgemm_gpu")
    zch.Store([table]).save(tmp_path)
    store = zch.Store([], backend="fbgemm")
    for attempt in (
        lambda: zch.Store([table], backend="fbgemm"),
        lambda: zch.Store.load(tmp_path, backend="fbgemm"),
        lambda: store.restore(tmp_path),
    ):
        with pytest.raises(zch.InvalidInput, match=f"cannot serve table '{table.name}', as it"):
            attempt()
    assert not store.tables


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:9999"}, "CUDA build of torch|no GPU is visible|there is no cuda:9999"),
        ({"device": "cuda:9999", "backend": "native"}, "CUDA build|no GPU|there is no cuda:9999"),
        ({"device": "mps"}, '"cuda:N", not'),
        ({"backend": "jax"}, "'native', 'torch', 'fbgemm'"),
    ],
)
def test_there_is_no_fallback_to_the_cpu(options, message):
    with pytest.raises(zch.InvalidInput, match=message):
        zch.Store(FUSED, **options)


def test_a_mismatched_fbgemm_names_the_right_one(monkeypatch):
    pytest.importorskip("fbgemm_gpu")
    monkeypatch.setattr(torch, "__version__", "2.11.0")
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "1.8.0")
    with pytest.raises(zch.InvalidInput, match=r"not built for torch 2\.11.*fbgemm-gpu-cpu==1\.6"):
        zch.Store(FUSED, backend="fbgemm")
    monkeypatch.setattr(placement, "_checked_gpu", lambda index: "cuda:0")
    with pytest.raises(zch.InvalidInput, match="CPU build cannot use a GPU"):
        zch.Store(FUSED, device="cuda")


@pytest.mark.parametrize(
    ("absent", "message"), [("fbgemm_gpu", "FBGEMM is not installed"), ("torch", "needs torch")]
)
def test_a_missing_package_is_named(absent, message):
    program = f"import sys; sys.modules[{absent!r}] = None; import zch_server.__main__"
    command = [sys.executable, "-P", "-c", program, "--port=0", "--backend=fbgemm"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_build_that_cannot_launch_is_refused_at_once(fbgemm_calls, monkeypatch):
    def no_kernel(*_):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr("zch.engine.tensor.fbgemm_segment.FbgemmSegment.apply", no_kernel)
    placement._try_fbgemm.cache_clear()
    with pytest.raises(zch.InvalidInput, match=r'no kernel image.*backend "torch"'):
        zch.Store(FUSED, backend="fbgemm")
