"""Gives each documented install to a resolver, and requires a set of packages that works.

uv resolves from the packages' metadata, so nothing large is downloaded and nothing is installed.
"""

import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

from zch.engine.fbgemm_versions import (
    CPU_BUILD,
    CUDA_BUILD,
    FBGEMM_FOR_TORCH,
    minor,
    mismatch,
    repair_command,
)

ROOT = Path(__file__).resolve().parent.parent
PINS = f"--constraint={ROOT / 'requirements' / 'constraints.txt'}"
COMPILE = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--system-certs"]
COMPILE += ["--no-header", "--no-annotate", "--python-platform=x86_64-manylinux_2_28"]

Versions = dict[str, str]
# pip keeps an installed package that a range admits, so an install also starts from old ones.
STARTS: list[Versions] = [{}, {"torch": "2.11.0", "numpy": "1.26.4", "matplotlib": "3.8.0"}]


def resolve(arguments: list[str], installed: Versions, *options: str) -> Versions:
    """What is installed after `pip install` with these arguments."""
    lines = [word for word in arguments if not word.startswith("-")]
    options += tuple(word for word in arguments if word == "--no-deps")
    with tempfile.TemporaryDirectory() as directory:
        # uv prefers the versions that its output already has, as pip does the installed ones.
        output = Path(directory, "installed.txt")
        output.write_text("".join(f"{name}=={version}\n" for name, version in installed.items()))
        command = [*COMPILE, f"--output-file={output}", *options]
        subprocess.run(command, input="\n".join(lines), text=True, cwd=ROOT, check=True)
        return installed | dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", output.read_text()))


def follow(commands: list[str], installed: Versions, *options: str) -> Versions:
    for command in commands:
        _, verb, *arguments = shlex.split(command, comments=True)
        if verb == "uninstall":
            installed = {name: v for name, v in installed.items() if name not in arguments}
        else:
            installed = resolve(arguments, installed, *options)
    return installed


def builds_of(installed: Versions) -> Versions:
    return {name: installed[name] for name in (CUDA_BUILD, CPU_BUILD) if name in installed}


def faults(installed: Versions) -> Iterator[str]:
    """What the packages need of each other, but do not declare."""
    builds = builds_of(installed)
    if len(builds) > 1:
        yield "both builds of FBGEMM"
    if builds and (reason := mismatch(installed["torch"], builds, cuda=False)):
        yield reason
    if "torchrec" in installed and minor(installed["torchrec"]) not in map(minor, builds.values()):
        yield f"TorchRec {installed['torchrec']} without its FBGEMM"
    if "pyarrow" in installed and installed["numpy"].startswith("1."):
        yield "PyArrow with NumPy 1"


def require_working(what: str, installed: Versions) -> None:
    names = ("torch", CUDA_BUILD, CPU_BUILD, "torchrec", "numpy")
    shown = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
    print(f"{what}: {shown}", flush=True)
    if found := list(faults(installed)):
        sys.exit(f"that set does not work: {'; '.join(found)}")


def documented_installs() -> list[list[str]]:
    """The `pip install` lines of each block of the manual, and each one in its text."""
    found = []
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text(encoding="utf-8")
        for block in re.findall(r"(?s)```sh\n(.*?)```", text):
            found.append(re.findall(r"(?m)^pip install .*", block))
        found += [[span] for span in re.findall(r"`(pip install [^`]+)`", text)]
    return [
        commands for at, commands in enumerate(found) if commands and commands not in found[:at]
    ]


def check_documented_installs() -> None:
    installs = documented_installs()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    if missing := [name for name in extras if [f'pip install -e ".[{name}]"'] not in installs]:
        sys.exit(f"the manual does not say how to install the extras {missing}")
    for commands in installs:
        for start in STARTS:
            what = " && ".join(commands) + (", over old packages" if start else "")
            require_working(what, follow(commands, start))


def check_advice() -> None:
    """From each kind of broken set, the command in zch's error must lead to a working one."""
    newest = resolve(["torch"], {})["torch"]
    broken = [(f"{torch}.0", {CPU_BUILD: "1.5.0"}) for torch in FBGEMM_FOR_TORCH]
    broken += [
        (newest, {CUDA_BUILD: "1.8.0"}),
        ("2.13.0", {CUDA_BUILD: "1.9.0", CPU_BUILD: "1.8.0"}),
    ]
    for torch, builds in broken:
        for cuda in (False, True):
            advice = repair_command(torch, builds, cuda)
            after = follow(advice.split(" && "), {"torch": torch, **builds})
            require_working(f"torch {torch}, {advice}", after)
            if list(builds_of(after)) != [CUDA_BUILD if cuda else CPU_BUILD]:
                sys.exit("that set has no FBGEMM for the device")


def main() -> None:
    check_documented_installs()
    check_advice()
    require_working("the CUDA image", resolve([".", CUDA_BUILD], {}, PINS))
    # Without its pins, an extra would give this, and the check must see that.
    if not any(faults(resolve(["torch==2.13.*", CPU_BUILD], {}))):
        sys.exit("the check passes the newest FBGEMM with torch 2.13")
    print("every documented install resolves to a working set")


if __name__ == "__main__":
    main()
