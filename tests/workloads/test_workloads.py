import pytest
import torch

from zch.workloads import demo
from zch.workloads.bench import cases
from zch.workloads.bench.timing import Workload
from zch.workloads.metrics import auc


def test_auc_is_the_share_of_pairs_in_order():
    torch.manual_seed(0)
    scores, labels = torch.randint(9, (200,)).float(), torch.randint(2, (200,))
    gaps = scores[labels == 1][:, None] - scores[labels == 0]
    assert auc(scores, labels) == pytest.approx(float((gaps.sign() + 1).mean() / 2))


def test_the_demo_keeps_its_bits_and_beats_hashing():
    torch.manual_seed(0)
    users, movies = torch.randint(100, (2, 5000))
    liked = (torch.randn(100)[users] + torch.randn(100)[movies] > 0).float()
    outcomes = demo.compare(demo.Ratings(users, movies, liked), before=2, after=3)
    assert outcomes["resharded"] == outcomes["unbroken"]
    assert outcomes["resharded"].auc > max(0.95, outcomes["hashing"].auc + 0.05)


@pytest.mark.parametrize("name", cases.CASES)
def test_each_benchmark_agrees_with_its_peer(name):
    pytest.importorskip("torchrec")
    workload = Workload(live_ids=20_000, batch=512, dim=8, rounds=1)
    comparisons = list(cases.CASES[name](workload))  # A case raises if the two sides differ.
    assert comparisons
    assert all(c.ours.median > 0 and c.theirs.median > 0 for c in comparisons)
