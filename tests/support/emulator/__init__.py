"""A GPU for machines that have none. docs/contributing.md says what it can and cannot show.

`device` makes torch believe in cuda:0, and `library` runs the kernels' own source on the CPU. All
of zch's code between the two, its launch code included, runs unchanged.
"""

import functools
import os
from pathlib import Path


@functools.cache
def install():
    """For the rest of this process, and for the processes that it starts with "cuda" in a flag."""
    from emulator import device, library, signatures
    from zch import tensors
    from zch.engine.cuda import driver
    from zch.engine.cuda.gpu import Gpu

    device.install()
    tensors.PLAIN_TYPES.add(device.OnDevice)
    emulated, launch = library.Driver(library.build()), Gpu._launch
    driver._driver = lambda: emulated

    def checked_launch(gpu, kernel, blocks, threads, arguments):
        signatures.check_launch(kernel, arguments)
        device.counts["launches"] += blocks > 0
        device.launched.add(kernel)
        launch(gpu, kernel, blocks, threads, arguments)

    Gpu._launch = checked_launch
    here = Path(__file__).parent
    paths = [str(here / "site"), str(here.parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["XDG_CACHE_HOME"] = str(library.BUILD)
