import pytest

from zch.workloads.bench import cases
from zch.workloads.bench.timing import Workload


@pytest.mark.parametrize("name", cases.CASES)
def test_each_benchmark_agrees_with_its_peer(name):
    pytest.importorskip("torchrec")
    workload = Workload(live_ids=20_000, batch=512, dim=8, rounds=1)
    comparisons = list(cases.CASES[name](workload))  # A case raises if the two sides differ.
    assert comparisons
    assert all(c.ours.median > 0 and c.theirs.median > 0 for c in comparisons)
