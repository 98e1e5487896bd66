"""Which FBGEMM goes with which torch, and the commands that repair a wrong pair.

Each FBGEMM is built for one torch, but its wheels do not say so, and pip pairs it with any.
Beside another torch its libraries may end the process as they load, so only metadata is read here.
"""

import contextlib
import importlib.metadata
import re
from collections.abc import Mapping

# From FBGEMM's own table, oldest first. The extras in pyproject.toml pin the last pair.
FBGEMM_FOR_TORCH = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
# Both own the same files, so to uninstall one breaks the other.
CUDA_BUILD, CPU_BUILD = "fbgemm-gpu", "fbgemm-gpu-cpu"

_NEWEST_TORCH, _NEWEST_FBGEMM = list(FBGEMM_FOR_TORCH.items())[-1]


def installed_builds() -> dict[str, str]:
    """The version of each of the two packages that this environment has."""
    builds = {}
    for package in (CUDA_BUILD, CPU_BUILD):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            builds[package] = importlib.metadata.version(package)
    return builds


def mismatch(torch_version: str, builds: Mapping[str, str], cuda: bool) -> str | None:
    """Why these builds cannot work, as far as their names and versions tell."""
    if cuda and CPU_BUILD in builds:
        return "FBGEMM's CPU build cannot use a GPU"
    for package, version in builds.items():
        if not _is_built_for(version, torch_version):
            return f"{package} {version} was not built for torch {minor(torch_version)}"
    return None


def repair_command(torch_version: str, builds: Mapping[str, str], cuda: bool) -> str:
    """It keeps this torch, unless there is no FBGEMM for it."""
    # The CUDA build does not even load without NVIDIA's driver.
    package = CUDA_BUILD if cuda else CPU_BUILD
    if matching := FBGEMM_FOR_TORCH.get(minor(torch_version)):
        install = f"pip install '{package}=={matching}.*'"
    else:
        install = f"pip install 'torch=={_NEWEST_TORCH}.*' '{package}=={_NEWEST_FBGEMM}.*'"
    # Or pip would keep the other build, or take a package that has lost its files for whole.
    return f"pip uninstall -y {' '.join(builds)} && {install}" if builds else install


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _is_built_for(fbgemm_version: str, torch_version: str) -> bool:
    """A build from source, or a pair of which both are newer than the table, may be right."""
    if "+git" in fbgemm_version:
        return True
    if _is_after(fbgemm_version, _NEWEST_FBGEMM) and _is_after(torch_version, _NEWEST_TORCH):
        return True
    return FBGEMM_FOR_TORCH.get(minor(torch_version)) == minor(fbgemm_version)


def _is_after(version: str, other: str) -> bool:
    first, second = ([int(n) for n in re.findall(r"\d+", minor(v))] for v in (version, other))
    return first > second
