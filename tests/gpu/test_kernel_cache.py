"""Compiled kernels are kept, and a cache that fails costs only time."""

import pytest

pytest.importorskip("cuda.bindings.nvrtc")

import zch
from zch.engine.cuda import compiler


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Of one small kernel, which a test may change."""
    files, made, compile_for = (
        {"cuda/std.hpp": "", "k.cu": "__global__ void k() {}"},
        [],
        compiler.compile_for,
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "sources", lambda: files)
    monkeypatch.setattr(compiler, "compile_for", lambda *a: made.append(a[0]) or compile_for(*a))
    return made


def test_each_architecture_and_source_is_compiled_once(compilations):
    first = compiler.cubin_for(80)
    assert compiler.cubin_for(80) == first != compiler.cubin_for(90)
    compiler.sources()["k.cu"] = "__global__ void other() {}"
    assert compiler.cubin_for(80) != first
    assert compilations == [80, 90, 80]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b""])
def test_a_damaged_file_is_replaced(compilations, tmp_path, damage):
    cubin = compiler.cubin_for(80)
    (path,) = (tmp_path / "zch").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.cubin_for(80) == compiler.cubin_for(80) == cubin
    assert compilations == [80, 80]


def test_a_cache_that_cannot_be_written(compilations, tmp_path):
    (tmp_path / "zch").write_text("no folder")
    with pytest.warns(RuntimeWarning, match="cannot be kept in .*Set XDG_CACHE_HOME"):
        assert compiler.cubin_for(80).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("architecture", "remedy"),
    [(61, "7.0 or more"), (70, "for an older CUDA"), (990, "99.0; install a torch for a newer")],
)
def test_an_unknown_architecture(architecture, remedy):
    with pytest.raises(zch.InvalidInput, match=remedy):
        compiler.cubin_for(architecture)
