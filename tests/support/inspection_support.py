"""A store with known records, and `zch inspect` run in this process."""

import json

import numpy as np
from click.testing import CliRunner

import zch
from zch.cli.inspect import inspect

TABLES = [
    zch.Table("user", 2, optimizer=zch.optim.Adagrad(lr=0.5), init=zch.init.Zeros()),
    zch.Table("plain", 1, optimizer=zch.optim.SGD(lr=1.0), init=zch.init.Zeros()),
    zch.Table("rare", 1, min_count=3),
    zch.Table("unused", 1),
]
IDS = np.arange(-50, 51)


def train(store):
    """Two steps. The second, at clock 40, has ID -1 twice."""
    store.update({"user": (IDS, np.zeros((IDS.size, 2), np.float32))})
    gradients = {"user": [[1.0, -2.0]] * 2, "plain": [[0.25]] * 2, "rare": [[1.0]] * 2}
    store.update({n: ([-1, -1], np.array(g, np.float32)) for n, g in gradients.items()}, clock=40)
    return store


def run(target, *flags, status=0):
    target = ",".join(target) if isinstance(target, list) else str(target)
    result = CliRunner().invoke(inspect, [target, *map(str, flags)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report_of(target, *flags, status=0):
    return json.loads(run(target, "--json", *flags, status=status).stdout)


def words_of(result):
    return [line.split() for line in result.stdout.splitlines()]
