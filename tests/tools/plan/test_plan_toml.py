"""A TOML file of tables, as people write it."""

import pytest

TOML = """# Größen
[tables."café"]
dim = 16
optimizer = { name = "sgd", momentum = 0.9 }
init = { name = "normal", std = 0.01 }
ids = 1_000_000
ids_per_step = 500
"""


@pytest.mark.parametrize(
    "data",
    [
        TOML.encode(),
        TOML.replace("\n", "\r\n").encode("utf-8-sig"),
        TOML.encode("utf-16"),
        TOML.encode("cp1252"),
        TOML.replace("1_000_000", "1e6").replace("sgd", "SGD").encode(),
    ],
)
def test_every_spelling_gives_the_same_table(planned, data):
    report = planned(data)
    table = {"rows": 10**6, "pending": 0, "estimated": False, "dim": 16, "optimizer": "sgd"}
    assert report["tables"] == {"café": {**table, "ids_per_step": 500}}
    # Momentum doubles the row.
    assert report["at"][1]["host_memory"]["rows"] == pytest.approx(128e6, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "rows", "pending", "evicts"),
    [
        ("capacity = 100_000", 156_672, 0, True),
        ("capacity = 100_000, ids = 5000", 5000, 0, False),
        ('capacity = 100_000, ids = 1e9, eviction = "none"', 156_672, 0, False),
        ("ids = 1000, ttl = 5", 1000, 0, True),
        ("ids = 1000, min_count = 2, pending = 70", 1000, 70, False),
        ("ids = 1000, min_count = 2", 1000, 768 * 4096 + 4000, True),
        ("ids = 0", 0, 0, False),
    ],
)
def test_the_policy_decides_what_is_held(planned, settings, rows, pending, evicts):
    report = planned(f"tables.t = {{ dim = 8, {settings} }}")
    assert (report["tables"]["t"]["rows"], report["tables"]["t"]["pending"]) == (rows, pending)
    assert (report["at"][1]["host_memory"]["eviction"] > 0) == evicts


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("", "such as [tables.user]"),
        ('[[tables]]\nname = "t"', "such as [tables.user]"),
        ("[table.t]", "did you mean 'tables'?"),
        ("[tables]\ndim = 8", "table 'dim' must be a table of settings"),
        ("tables.t = { dim = 8, capcity = 5 }", "did you mean 'capacity'?"),
        ("tables.t = { ids = 5 }", "table 't' lacks dim"),
        ("tables.t = { dim = 8 }", "table 't' lacks ids"),
        ("tables.t = { dim = 8, ids = 1.5 }", "ids must be an integer"),
        ("tables.t = { dim = 8, ids = inf }", "ids must be an integer"),
        ("tables.t = { dim = 8, ids = 5, pending = 5 }", "min_count"),
        ('tables.t = { dim = 8, optimizer = "lion" }', "one of 'sgd', 'adagrad'"),
        ("tables.t = { dim = 8, optimizer = { lr = 1 } }", "optimizer lacks its name"),
        ('tables.t = { dim = 8, optimizer = { name = "adam", beta = 1 } }', "mean 'betas'?"),
        ('tables.t = { dim = 8, optimizer = { name = "sgd", lr = -1 } }', "'t': optimizer: SGD's"),
        ("[tables.t]\nids = 1,000", "line 2"),
        ("[tables.t]\ndim\xa0= 8", "line 2, column 4); that is a non-breaking space"),
        ("[tables.t]\ninit = \u201czeros\u201d", "left double quotation mark"),
    ],
)
def test_a_mistake_is_named(run_plan, toml, message):
    result = run_plan(toml)
    assert result.exit_code == 1
    assert "tables.toml" in result.output and message in result.output


@pytest.mark.parametrize("flag", ["--dim=8", "--ids=user", "--host-memory=1GB"])
def test_a_flag_that_would_have_no_effect_is_refused(run_plan, flag):
    result = run_plan(TOML, flag)
    assert result.exit_code == 2 and f"{flag.partition('=')[0]} is for" in result.output
