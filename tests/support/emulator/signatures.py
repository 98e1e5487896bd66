"""What each kernel takes, by its source and by its PTX, to hold the launches of zch against."""

import functools
import hashlib
import re
from typing import NamedTuple

import torch

from emulator import library
from emulator.device import OnDevice
from zch.engine.cuda import compiler

INTEGERS = ("Index", "Id", "std::int64_t")
DTYPES = {
    **dict.fromkeys([*INTEGERS, "std::uint64_t", "unsigned long long", "RowPointer"], torch.int64),
    **dict.fromkeys(["std::int32_t", "Slot"], torch.int32),
    "std::uint8_t": torch.uint8,
    "float": torch.float32,
}


class Field(NamedTuple):
    name: str
    base: str
    stars: int


@functools.cache
def _code():
    return re.sub(r"//.*", "", "\n".join(compiler.sources().values()))


def _fields(declaration):
    """Of `const float *a, *b`, for one."""
    first, *others = re.sub(r"\bconst\b", "", declaration).split(",")
    base, stars, name = re.fullmatch(r"\s*([\w: ]+?)([\s*]+)(\w+)\s*", first).groups()
    fields = [Field(name, base, stars.count("*"))]
    return fields + [Field(other.strip(" *\n"), base, other.count("*")) for other in others]


@functools.cache
def kernels():
    found = re.findall(r"(?m)^ZCH_KERNEL (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(([^)]*)\)", _code())
    return {name: [_fields(one)[0] for one in listed.split(",")] for name, listed in found}


@functools.cache
def struct(name):
    """Its data members."""
    (body,) = re.findall(rf"(?ms)^struct {name} \{{(.*?)^\}};", _code())
    while "{" in body:
        body = re.sub(r"\{[^{}]*\}", ";", body)
    statements = [each for each in body.split(";") if each.strip() and "(" not in each]
    return [field for statement in statements for field in _fields(statement)]


@functools.cache
def compiled_parameters():
    """By kernel, each parameter's type and bytes in the PTX."""
    sources = compiler.sources()
    path = library.BUILD / f"{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}.ptx"
    if not path.exists():
        draft = path.with_suffix(f".{id(sources)}")
        draft.write_text(compiler.compile_for(90, sources).ptx)
        draft.replace(path)
    parameter = r"\.param (?:\.align \d+ )?\.([a-z])(\d+) [^,\[]*(?:\[(\d+)\])?"
    return {
        name: [
            (kind, int(bits) // 8 * int(n or 1)) for kind, bits, n in re.findall(parameter, text)
        ]
        for name, text in re.findall(r"\.entry (\w+)\(([^)]*)\)", path.read_text())
    }


def check_launch(kernel, arguments):
    declared, compiled = kernels()[kernel], compiled_parameters()[kernel]
    assert len(arguments) == len(compiled), f"{kernel} takes {len(compiled)} arguments"
    for argument, field, expected in zip(arguments, declared, compiled, strict=True):
        kind = "b" if isinstance(argument, tuple) else "f" if isinstance(argument, float) else "u"
        found = kind, _checked_bytes(argument, field, kernel)
        assert found == expected, f"{kernel}: {field.name} is {expected} in the PTX, not {found}"


def _checked_bytes(argument, field, where):
    what = f"{where}: {field.name}"
    if field.stars and argument is not None:
        assert isinstance(argument, OnDevice), f"{what} must be on the GPU"
        # An array of structs is bytes, and one of pointers is integers.
        dtype = torch.int64 if field.stars > 1 else DTYPES.get(field.base, torch.uint8)
        assert argument.dtype == dtype, f"{what} must be {dtype}, not {argument.dtype}"
        assert argument.is_contiguous(), f"{what} must be contiguous"
    elif not field.stars and field.base in (*INTEGERS, "double"):
        kind = float if field.base == "double" else int
        assert isinstance(argument, kind), f"{what} must be {kind}, not {type(argument)}"
    elif not field.stars:
        members = struct(field.base)
        ours = type(argument).__name__, getattr(argument, "_fields", ())
        assert ours == (field.base, tuple(m.name for m in members)), f"{what} is no {ours}"
        return sum(map(functools.partial(_checked_bytes, where=what), argument, members))
    return 8
