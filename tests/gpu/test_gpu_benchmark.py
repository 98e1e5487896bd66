"""The benchmark's cases for a GPU agree with their peers, and give their results."""

import pytest
from bench_support import measure

pytestmark = pytest.mark.cuda


def test_a_step_beside_its_peer_and_a_copy():
    step, beside_a_copy = measure("gpu", tables=2)
    assert (step.ours.ids, step.theirs.ids) == (200, 200)
    assert step.ratio > 0 < beside_a_copy.value


def test_the_native_backend_beside_the_cpu():
    (result,) = measure("backends", device="cuda", backend="native")
    assert result.ratio > 0
