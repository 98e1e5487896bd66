"""Installs zch from its wheel, its sdist and a git URL, and uses each outside the checkout.

Last, it does the same on the oldest dependencies that pyproject.toml admits.
"""

import subprocess
import sys
import tarfile
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINS = f"--constraint={ROOT / 'requirements' / 'constraints.txt'}"


def tracked_files() -> set[str]:
    return set(subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines())


def require_files(archive: Path, found: set[str], wanted: set[str]) -> None:
    if found != wanted:
        sys.exit(
            f"{archive.name} has stray files {sorted(found - wanted)} "
            f"and lacks {sorted(wanted - found)}; delete, ignore or `git add` them"
        )


def check_sdist(sdist: Path) -> None:
    with tarfile.open(sdist) as archive:
        found = {member.name.partition("/")[2] for member in archive if member.isfile()}
    wanted = {name for name in tracked_files() if not name.startswith(".ci/")}
    require_files(sdist, found, wanted | {"PKG-INFO"})


def check_wheel(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = [item.filename for item in archive.infolist() if not item.is_dir()]
    found = {
        "zch/_native.so" if Path(name).match("zch/_native.*.so") else name
        for name in names
        if ".dist-info/" not in name
    }
    sources = (name for name in tracked_files() if name.startswith(("zch/", "server/zch_server/")))
    kernels = (f"zch/{n}" for n in tracked_files() if n.startswith(("csrc/common/", "csrc/cuda/")))
    expected = {"zch/_native.so", *kernels, *(n.removeprefix("server/") for n in sources)}
    require_files(wheel, found, expected)


def oldest_dependencies(*extras: str) -> list[str]:
    """All but torch, whose every release is gigabytes. An extra's floor replaces the package's."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *(project["optional-dependencies"][name] for name in extras)]
    floors = dict(line.split(">=") for group in groups for line in group)
    return [f"{name}=={floor}" for name, floor in floors.items() if name != "torch"]


def install_and_use(home: Path, *requirements: str, extras: tuple[str, ...] = ()) -> None:
    print("installing", *requirements, flush=True)
    python = home / "venv" / "bin" / "python"
    with tempfile.TemporaryDirectory(dir=home) as empty:
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements]
        subprocess.run(install, cwd=empty, check=True)
        use = [python, "-I", ROOT / "scripts" / "use_installed.py", *extras]
        subprocess.run(use, cwd=empty, check=True, timeout=600)
        uninstall = [python, "-m", "pip", "uninstall", "--quiet", "--yes", "zch"]
        subprocess.run(uninstall, cwd=empty, check=True)


def use_without_torch(home: Path, wheel: Path) -> None:
    """As docs/getting-started.md has it, on the checkpoints of the first release."""
    print("installing without torch", flush=True)
    python = home / "venv" / "bin" / "python"
    for requirements in (["--no-deps", str(wheel)], ["numpy", "xxhash", PINS]):
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    use = [python, "-I", ROOT / "scripts" / "use_without_torch.py", ROOT / "tests" / "checkpoint"]
    subprocess.run(use, cwd=home, check=True, timeout=600)
    subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "zch"], check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        subprocess.run([sys.executable, "-m", "build", "-q", "-o", home, ROOT], check=True)
        (sdist,), (wheel,) = home.glob("*.tar.gz"), home.glob("*.whl")
        check_sdist(sdist)
        check_wheel(wheel)

        # It gets only what zch declares, so an undeclared import fails.
        venv.create(home / "venv", with_pip=True, symlinks=True)
        use_without_torch(home, wheel)
        install_and_use(home, str(wheel), PINS)
        # The wheel has shown that the optimized build works, and that takes minutes each time.
        quick = "--config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"
        for source in (str(sdist), f"git+{ROOT.as_uri()}"):
            install_and_use(home, source, PINS, quick)
        if sys.version_info[:2] == (3, 11):
            install_and_use(home, str(wheel), *oldest_dependencies())
            install_and_use(
                home, f"{wheel}[train]", *oldest_dependencies("train"), extras=("train",)
            )
        else:
            print("the oldest dependencies were not tried: they have wheels for Python 3.11")
    print("every install works")


if __name__ == "__main__":
    main()
