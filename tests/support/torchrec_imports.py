"""Runs `zch import-torchrec`, and makes the smallest checkpoints that it takes."""

import torch
from click.testing import CliRunner

import zch
from zch.cli.main import main

MODULE = "_managed_collision_collection._managed_collision_modules.{}."
WEIGHT = "_embedding_module.embedding_bags.{}.weight"


def command(source, folder, *options):
    if isinstance(source, dict):
        torch.save(source, folder / "model.pt")
        source = folder / "model.pt"
    arguments = ["import-torchrec", str(source), str(folder / "out"), *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def imported(source, folder, *options):
    """The store and the report."""
    result = command(source, folder, *options)
    assert result.exit_code == 0, result.output
    return zch.Store.load(folder / "out"), result.output


def refusal(source, folder, *options):
    result = command(source, folder, *options)
    assert result.exit_code == 1, result.output
    assert not list(folder.glob("out")) + list(folder.glob(".zch*"))
    return result.output


def small_state(prefix="", table="item"):
    """An MCH table, in which the IDs -1, 0 and 7 own the rows 2, 0 and 1."""
    module = prefix + MODULE.format(table)
    return {
        module + "_mch_sorted_raw_ids": torch.tensor([-1, 0, 7, 2**63 - 1, 2**63 - 1]),
        module + "_mch_remapped_ids_mapping": torch.tensor([2, 0, 1, 3, 4]),
        prefix + WEIGHT.format(table): torch.arange(10.0).view(5, 2) / 3,
    }
