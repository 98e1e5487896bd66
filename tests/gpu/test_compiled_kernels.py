"""What NVRTC makes of the kernels. It needs no GPU."""

import functools
import re

import numpy as np
import pytest

pytest.importorskip("cuda.bindings.nvrtc")

from emulator import signatures

import zch
from zch.core.native import core
from zch.core.schema import Schema
from zch.engine.cuda import compiler, structs

ARCHITECTURES = [80, 90, 100]
INEXACT = (
    r"\bfma\.|\bmad\.\w*\.?f(?:32|64)|\.approx|\.ftz|\.full\b|\b(?:atom|red)\.\S*f(?:16|32|64)"
)
# Without `.rn`, the assembler may still fuse them.
MAY_BE_FUSED = r"\b(?:add|sub|mul)\.f(?:32|64)"


@functools.cache
def compiled(architecture):
    options = (*compiler.OPTIONS, "--ptxas-options=--verbose", "--no-cache")
    return compiler.compile_for(architecture, compiler.sources(), options)


def code_of(kernel, ptx):
    return re.search(rf"(?s)\.entry {kernel}\(.*?\n\}}\n", ptx)[0]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_builds_with_exact_arithmetic_and_spills_nothing(architecture):
    cubin, ptx, log = compiled(architecture)
    assert cubin.startswith(b"\x7fELF") and f".target sm_{architecture}" in ptx
    assert set(re.findall(r"\.entry (\w+)", ptx)) == signatures.kernels().keys()
    assert re.findall(f"{INEXACT}|{MAY_BE_FUSED}", ptx) == []
    assert re.findall(r"(\d+) bytes spill (?:stores|loads)", log) == ["0"] * 2 * len(
        signatures.kernels()
    )
    assert "warning" not in log


def test_those_patterns_do_find_inexact_code():
    source = (
        """extern "C" __global__ void k(float* x) { atomicAdd(x, x[1] * x[2] + x[3] / x[4]); }"""
    )
    files = {"cuda/std.hpp": "", "k.cu": source}
    ptx = compiler.compile_for(90, files, ["--use_fast_math"]).ptx
    assert {"fma.", ".approx", ".ftz", "atom.global.add.f32"} <= set(re.findall(INEXACT, ptx))


@pytest.mark.parametrize(
    "kernel", ["pool_bags", "sum_gradients", "update_rows", "read_slots", "write_slots"]
)
def test_rows_move_sixteen_bytes_at_a_time(kernel):
    code = code_of(kernel, compiled(90).ptx)
    assert re.search(r"\bld\.\S*v4\.[fb]32", code) and re.search(r"\bst\.\S*v4\.[fb]32", code)


def test_arrays_of_structs_have_the_layout_that_the_compiler_gives_them():
    """The parameters of each launch are checked as it happens, by the emulator."""
    dtypes = {name: value for name, value in vars(structs).items() if isinstance(value, np.dtype)}
    claims = []
    for name, dtype in dtypes.items():
        struct = name.title().replace("_", "")
        assert [field.name for field in signatures.struct(struct)] == list(dtype.names)
        claims += [f"sizeof({struct}) == {dtype.itemsize}"]
        claims += [f"sizeof({struct}::{field}) == 8" for field in dtype.names]
    constants = {name: value for name, value in vars(structs).items() if type(value) is int}
    claims += [f"k{name.title().replace('_', '')} == {value}" for name, value in constants.items()]
    # The host's compiler fills these two.
    claims += [f"sizeof({name}) == {size}" for name, size in sizes_on_the_host().items()]
    assert len(dtypes) > 8 and len(constants) > 8
    checks = "".join(f"static_assert({claim});\n" for claim in claims)
    files = {**compiler.sources(), "zz.cu": f"namespace zch::cuda {{\n{checks}}}"}
    assert compiler.compile_for(90, files).cubin


def sizes_on_the_host():
    schema = Schema({"t": zch.Table("t", 1)}, 0)
    index = core.ShardIndex(0, 768, core.RowFormat.training, core.RowHome.extents)
    index.declare(schema.native)
    share, rate = schema.select(("t",)).empty_share, np.ones(1)
    return {
        "Initializer": core.initializers(index, share).size,
        "RowUpdate": core.row_updates(index, share, rate, rate, 1).size,
    }
