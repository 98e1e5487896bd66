"""A small log with a signal in each kind of column, and `zch train` in this process."""

import json

import numpy as np
from click.testing import CliRunner

from zch.cli.main import main

ROWS, USERS, ITEMS = 6000, 150, 80
COLUMNS = ("--label=liked", "--ids=user,item,tags", "--dense=price")
QUICK = ("--batch-size=128", "--dim=4")


def write_log(path, seed=0, rows=ROWS):
    """Users, items and prices all move the label. The tastes are the same for every seed."""
    tastes, random = np.random.default_rng(99), np.random.default_rng(seed)
    users, items, prices = (
        random.integers(USERS, size=rows),
        random.integers(ITEMS, size=rows),
        random.random(rows),
    )
    scores = tastes.normal(size=USERS)[users] + tastes.normal(size=ITEMS)[items] + 2 * prices - 1
    lines = ["user,item,tags,price,liked,at"]
    for at, (user, item, price, score) in enumerate(zip(users, items, prices, scores, strict=True)):
        tags = "|".join(f"t{tag}" for tag in range(item % 3))
        shown = "" if at % 50 == 0 else f"{price:.3f}"
        lines.append(f"{2**63 + int(user)},i{item},{tags},{shown},{int(score > 0)},{at // 10}")
    path.write_text("\n".join(lines) + "\n")
    return path


def invoke(log, *flags, columns=COLUMNS):
    arguments = ["train", str(log), *columns, *QUICK, *map(str, flags)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def report(log, *flags, **options):
    result = invoke(log, "--json", *flags, **options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
