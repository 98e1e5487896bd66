"""Which pairs of torch and FBGEMM are refused. `make check-resolution` follows the advice."""

import pytest

from zch.engine.fbgemm_versions import (
    CPU_BUILD,
    CUDA_BUILD,
    FBGEMM_FOR_TORCH,
    minor,
    mismatch,
    repair_command,
)


def test_the_table_is_fbgemms_own():
    # The table of an older one ends before the oldest torch that zch takes.
    table = pytest.importorskip("fbgemm_gpu", "1.8")._fbgemm_torch_compat_table
    theirs = {torch: fbgemm for fbgemm, torch in table.items() if torch in FBGEMM_FOR_TORCH}
    assert theirs and theirs.items() <= FBGEMM_FOR_TORCH.items()


@pytest.mark.parametrize(
    ("torch", "fbgemm"),
    [
        ("2.13.0+cpu", "1.8.0"),
        ("2.14.1", "1.9.0+cu130"),
        ("2.14.0a0+gitabcdef", "1.9.0"),
        # Nothing is known of these, and so the trial step decides.
        ("2.17.0", "1.12.0"),
        ("2.17.0.dev20261201", "2026.12.1"),
        ("2.16.0", "1.9.0+git1234567"),
    ],
)
def test_pairs_that_pass(torch, fbgemm):
    assert mismatch(torch, {CUDA_BUILD: fbgemm}, cuda=True) is None


@pytest.mark.parametrize(
    ("torch", "fbgemm", "command"),
    [
        ("2.16.0", "1.9.0", "pip install 'torch==2.14.*' 'fbgemm-gpu==1.9.*'"),
        ("2.15.0", "1.5.0", "pip install 'torch==2.14.*' 'fbgemm-gpu==1.9.*'"),
        ("2.14.1", "1.8.0", "pip install 'fbgemm-gpu==1.9.*'"),
        ("2.14.1", "1.10.0", "pip install 'fbgemm-gpu==1.9.*'"),
        ("2.13.0", "1.9.0", "pip install 'fbgemm-gpu==1.8.*'"),
    ],
)
def test_pairs_that_are_refused(torch, fbgemm, command):
    builds = {CUDA_BUILD: fbgemm}
    reason = f"fbgemm-gpu {fbgemm} was not built for torch {minor(torch)}"
    assert mismatch(torch, builds, cuda=True) == reason
    assert repair_command(torch, builds, cuda=True) == f"pip uninstall -y fbgemm-gpu && {command}"


def test_builds_that_share_files_are_both_uninstalled():
    assert repair_command("2.13.0", {CUDA_BUILD: "1.8.0", CPU_BUILD: "1.8.0"}, cuda=False) == (
        "pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && pip install 'fbgemm-gpu-cpu==1.8.*'"
    )
