"""A GPU on which the kernels cannot give the CPU's bits is refused, or left to the host."""

import subprocess
import sys

import pytest
import torch
from golden_runs import TABLES, hash_of
from gpu_support import GPU, NATIVE

import zch
from zch.engine.cuda import compiler, driver, startup

pytestmark = pytest.mark.emulated


@pytest.fixture(autouse=True)
def first_use():
    def forget():
        startup.checked_gpu.cache_clear()
        startup.usable_gpu.cache_clear()
        startup.gpu_that_spills.cache_clear()

    forget()
    yield
    forget()


def test_the_check_runs_every_kernel():
    from emulator import device, signatures

    device.launched.clear()
    zch.Store(TABLES, **NATIVE)
    assert signatures.kernels().keys() - device.launched == {
        "fill_frames",
        "empty_frames",
        "take_frames",
    }
    zch.Store(TABLES, **NATIVE, max_memory="1GiB", spill="host")
    assert device.launched == signatures.kernels().keys()


@pytest.mark.parametrize(
    ("file", "right", "wrong", "what"),
    [
        (
            "common/optimizers.hpp",
            "sum[j] += g[j] * g[j]",
            "sum[j] = fmaf(g[j], g[j], sum[j])",
            "trained rows",
        ),
        ("cuda/sum.cu", "sum += fetched[i]", "sum += fetched[count - 1 - i]", "summed gradients"),
        ("cuda/table.hpp", "*view.id == id && ", "", "rows that were found"),
    ],
)
def test_a_wrong_bit_refuses_the_device_by_name(file, right, wrong, what, monkeypatch):
    from emulator import library

    emulated = library.Driver(library.build(library.planted(file, right, wrong)))
    monkeypatch.setattr(driver, "_driver", lambda: emulated)
    with pytest.raises(zch.InvalidInput, match=rf"cuda:0 \(emulated GPU\): the {what} differ"):
        zch.Store(TABLES, **NATIVE)


def no_nvrtc(monkeypatch):
    def fail():
        raise RuntimeError("Failed to dlopen libnvrtc.so.13")

    monkeypatch.setattr(compiler._nvrtc(), "nvrtcVersion", fail)
    return "NVRTC does not load .* pip install cuda-bindings nvidia-cuda-nvrtc"


def no_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda", None)
    return "needs cuda, which is not installed; install a CUDA build of torch"


def old_driver(monkeypatch):
    monkeypatch.setattr(driver._driver(), "cuDriverGetVersion", lambda: (0, 12040))
    return r"CUDA 12\.4, too old .* upgrade the driver"


def refused_image(monkeypatch):
    monkeypatch.setattr(compiler, "cubin_for", lambda _: b"junk")
    return "cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE; upgrade the driver"


def unknown_architecture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (42, 0))
    return r"capability 42\.0; install a torch for a newer CUDA"


def failed_launch(monkeypatch):
    failure = driver._driver().CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    monkeypatch.setattr(driver._driver(), "cuLaunchKernel", lambda *_: (failure,))
    return "LAUNCH_OUT_OF_RESOURCES. Try another driver"


@pytest.mark.parametrize(
    "obstacle",
    [no_nvrtc, no_bindings, old_driver, refused_image, unknown_architecture, failed_launch],
)
def test_the_native_backend_names_the_fix_and_other_stores_carry_on(obstacle, monkeypatch):
    message = obstacle(monkeypatch)
    with pytest.raises(zch.InvalidInput, match=message):
        zch.Store(TABLES, **NATIVE)
    with pytest.warns(RuntimeWarning, match=f"on the host, which is slower: .*{message}"):
        rows = zch.Store(TABLES).lookup({"user": torch.arange(5, device=GPU)})["user"]
    assert rows.is_cuda and rows.cpu().equal(zch.Store(TABLES).lookup({"user": range(5)})["user"])


@pytest.mark.parametrize("name", ["steps", "clipped", "partly frozen", "separate modules"])
def test_with_the_kernels_switched_off_the_host_gives_the_same_bits(name, monkeypatch):
    from emulator import device

    monkeypatch.setenv("ZCH_CUDA_KERNELS", "0")
    device.launched.clear()
    assert hash_of(name, zch.Store(TABLES), GPU) == hash_of(name, zch.Store(TABLES))
    assert not device.launched


def test_a_full_device_is_tried_again_later(monkeypatch):
    from emulator.device import memory

    with monkeypatch.context() as patch:
        patch.setattr(memory, "limit", memory.used)
        with pytest.raises(zch.OutOfMemory, match="free memory on cuda:0"):
            zch.Store(TABLES, **NATIVE)
    assert zch.Store(TABLES, **NATIVE).stats()["user"].backend == "native"


THROUGH_THE_BINDINGS = """
import torch
from emulator import device
from zch.engine.cuda import startup
device.install()
print(startup.gpu_that_spills(device.GPU).name)
"""


@pytest.mark.skipif(torch.version.cuda is not None, reason="torch would load the stand-in too")
def test_the_launches_pass_through_the_real_bindings(monkeypatch):
    from emulator import library

    compiler.cubin_for(90)  # Or NVRTC would ask the stand-in for more than it has.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.build().parent))
    output = subprocess.check_output([sys.executable, "-"], input=THROUGH_THE_BINDINGS, text=True)
    assert output == "cuda:0 (emulated GPU)\n"
