"""What a run was measured on."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

from zch.core import native

_PACKAGES = ("zch", "torch", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu", "grpcio", "numpy")


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def hardware() -> dict[str, Any]:
    native.configure()
    huge_pages = _found("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]")
    return {
        "cpu": _found("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine(),
        "cores": native.usable_cpus(),
        "simd": native.core.simd_name(),
        "memory_bytes": memory_bytes(),
        "huge_pages": huge_pages,
        "system": platform.platform(),
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _found(path: str, pattern: str) -> str | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, Path(path).read_text()):
            return match[1]
    return None


def memory_status() -> dict[str, int]:
    """This process's bytes, by Linux's names for them."""
    lines = re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {name: 1024 * int(kilobytes) for name, kilobytes in lines}
