import pytest

from zch.tools.bench.catalog import CASES
from zch.tools.bench.runs import plan

TINY = {"rows": 2000, "batch_sizes": (200,), "dim": 8, "rounds": 1, "seconds": 0.01}


def measure(name, **given):
    for module in CASES[name].needs:
        pytest.importorskip(module)
    tiny = {option: value for option, value in TINY.items() if option in CASES[name].takes}
    (run,), _ = plan([name], tiny | given)
    return run.measure()
