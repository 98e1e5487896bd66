"""Compiles csrc/cuda/ with NVRTC, which needs neither a GPU nor a driver, and keeps the result."""

import hashlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zch import optional
from zch.core.native import core
from zch.errors import InvalidInput, warn

SOURCE_FOLDER = Path(core.__file__).with_name("csrc")
# IEEE arithmetic as on the CPU: nothing fused, nothing approximated, and denormals kept.
OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
)
INSTALL = "install a CUDA build of torch, or run pip install cuda-bindings nvidia-cuda-nvrtc"

_OLDEST_ARCHITECTURE = 70  # The sort needs __match_any_sync.
_OLDEST_NVRTC = (12, 0)  # For C++20.
_STANDARD_HEADERS = ("algorithm", "bit", "cmath", "cstddef", "cstdint", "cstring", "limits")
_CHECKSUM_BYTES = 32


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def sources() -> dict[str, str]:
    """By the names under which they include each other."""
    paths = sorted([*SOURCE_FOLDER.glob("*/*.hpp"), *SOURCE_FOLDER.glob("*/*.cu")])
    return {f"{path.parent.name}/{path.name}": path.read_text("utf-8") for path in paths}


def nvrtc_version() -> tuple[int, int]:
    nvrtc = _nvrtc()
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # Each release of the bindings has its own kind.
        raise InvalidInput(f"NVRTC does not load ({optional.causes(error)}); {INSTALL}") from error
    if (major, minor) < _OLDEST_NVRTC:
        raise InvalidInput(
            f"NVRTC {major}.{minor} is too old; install a torch for CUDA 12 or newer"
        )
    return major, minor


def cubin_for(architecture: int) -> bytes:
    """`architecture` is 90 for compute capability 9.0."""
    version, files = nvrtc_version(), sources()
    _check_architecture(architecture, version)
    key = hashlib.sha256(repr((version, OPTIONS, files)).encode()).hexdigest()[:32]
    path = _cache_folder() / f"sm_{architecture}-{key}.cubin"
    if (cubin := _read_cached(path)) is None:
        cubin = compile_for(architecture, files).cubin
        _write_cached(path, cubin)
    return cubin


def compile_for(
    architecture: int, files: Mapping[str, str], options: Sequence[str] = OPTIONS
) -> Compiled:
    nvrtc = _nvrtc()
    main = "".join(f'#include "{name}"\n' for name in files if name.endswith(".cu"))
    headers = {**files, **dict.fromkeys(_STANDARD_HEADERS, files["cuda/std.hpp"])}
    texts, names = (list(map(str.encode, part)) for part in (headers.values(), headers))
    _, program = nvrtc.nvrtcCreateProgram(main.encode(), b"zch.cu", len(headers), texts, names)

    def output(kind: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data := bytearray(size))
        return bytes(data)

    try:
        flags = [option.encode() for option in (*options, f"--gpu-architecture=sm_{architecture}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise InvalidInput(
                f"NVRTC cannot compile zch's kernels: {log.strip()[:500] or status.name}; {INSTALL}"
            )
        return Compiled(output("CUBIN"), output("PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _nvrtc() -> Any:
    return optional.require("cuda.bindings.nvrtc", "compiling zch's kernels", INSTALL)


def _check_architecture(architecture: int, version: tuple[int, int]) -> None:
    known = [each for each in _nvrtc().nvrtcGetSupportedArchs()[1] if each >= _OLDEST_ARCHITECTURE]
    if architecture in known:
        return
    remedy = f"install a torch for {'an older' if architecture < min(known) else 'a newer'} CUDA"
    if architecture < _OLDEST_ARCHITECTURE:
        remedy = "use a GPU of compute capability 7.0 or more"
    raise InvalidInput(
        f"NVRTC {version[0]}.{version[1]} cannot compile zch's kernels for compute capability "
        f"{architecture / 10:.1f}; {remedy}"
    )


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "zch")


def _read_cached(path: Path) -> bytes | None:
    """A damaged file counts as none, as the driver would trust it."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, cubin = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == checksum else None


def _write_cached(path: Path, cubin: bytes) -> None:
    """By a rename, as the workers of a machine all start at once."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
    except OSError as error:
        warn(
            f"zch's compiled kernels cannot be kept in {path.parent} ({error.strerror}), so each "
            "process compiles them anew. Set XDG_CACHE_HOME to a folder that it may write to"
        )
