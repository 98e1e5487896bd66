"""The time of a step. `zch bench network` holds it against real workers."""

import pytest

TOML = "tables.t = { dim = 64, ids = 1e6, ids_per_step = 100_000 }"


def test_a_slow_link_takes_as_long_as_its_bytes(planned):
    line = planned(TOML, "--gbits=0.1")["at"][1]
    assert line["step_limit"] == "bandwidth"
    assert 1 < line["step_seconds"] / (8 * line["traffic_per_step"] / 0.1e9) < 1.02


def test_a_lone_worker_takes_two_round_trips_and_several_take_three(planned):
    near, far = (planned(TOML, f"--round-trip-ms={ms}")["at"] for ms in (0, 500))
    added = [far[size]["step_seconds"] - near[size]["step_seconds"] for size in (1, 2)]
    assert added == pytest.approx([1.0, 1.5]) and far[1]["step_limit"] == "delay"


def test_many_workers_are_limited_by_calls_and_few_by_rows(planned):
    lines = planned(TOML, "--gbits=400", "--trainers=16")["at"]
    assert (lines[2]["step_limit"], lines[768]["step_limit"]) == ("bytes", "calls")
    assert lines[2]["step_seconds"] > lines[16]["step_seconds"] < lines[768]["step_seconds"]


@pytest.mark.parametrize("flag", ["--gbits=0", "--gbits=nan", "--round-trip-ms=-1"])
def test_an_impossible_network_is_refused(run_plan, flag):
    result = run_plan(TOML, flag)
    assert result.exit_code == 2 and "it must be from" in result.output
