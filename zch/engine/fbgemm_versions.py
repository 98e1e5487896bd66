"""Which FBGEMM goes with which torch, and the commands that repair a wrong pair.

Each FBGEMM is built for one torch, but its wheels do not say so, and pip pairs it with any.
Beside another torch its libraries may end the process as they load, so only metadata is read here.
"""

import contextlib
import importlib.metadata
import importlib.util
import re
from collections.abc import Mapping

# From FBGEMM's own table, oldest first. The extras in pyproject.toml pin the last pair.
FBGEMM_FOR_TORCH = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
# Both own the same files, so to uninstall one breaks the other.
CUDA_BUILD, CPU_BUILD = "fbgemm-gpu", "fbgemm-gpu-cpu"

_NEWEST_TORCH, _NEWEST_FBGEMM = list(FBGEMM_FOR_TORCH.items())[-1]


def installed_problem(torch_version: str, cuda: bool) -> str | None:
    """`problem`, for the packages of this environment."""
    builds = {}
    for package in (CUDA_BUILD, CPU_BUILD):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            builds[package] = importlib.metadata.version(package)
    return problem(torch_version, builds, cuda, importlib.util.find_spec("fbgemm_gpu") is not None)


def problem(
    torch_version: str, builds: Mapping[str, str], cuda: bool, has_files: bool = True
) -> str | None:
    """Why FBGEMM cannot be used, and what to run. `builds` has the version of each package."""
    wrong = [f"{name} {v}" for name, v in builds.items() if not _is_built_for(v, torch_version)]
    if not has_files:
        reason = "FBGEMM is not installed"
    elif cuda and CPU_BUILD in builds:
        reason = "FBGEMM's CPU build cannot use a GPU"
    elif wrong:
        reason = f"{wrong[0]} was not built for torch {minor(torch_version)}"
    else:
        return None

    # The CUDA build serves a CPU too, and TorchRec depends on it, so it stays the choice.
    package = CUDA_BUILD if cuda or list(builds) == [CUDA_BUILD] else CPU_BUILD
    if matching := FBGEMM_FOR_TORCH.get(minor(torch_version)):
        command = f"pip install '{package}=={matching}.*'"
    else:
        reason += f", and zch knows of no FBGEMM for torch {minor(torch_version)}"
        command = f"pip install 'torch=={_NEWEST_TORCH}.*' '{package}=={_NEWEST_FBGEMM}.*'"
    # Or pip would keep the other build, or take a package that has lost its files for whole.
    if builds and not (has_files and list(builds) == [package]):
        command = f"pip uninstall -y {' '.join(builds)} && {command}"
    return f"{reason}. Run `{command}`"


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
