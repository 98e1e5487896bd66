"""The migration page's model trains before the move, and after it by each route."""

import re
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from zch.cli.main import main

PAGE = (Path(__file__).parents[2] / "docs" / "migration.md").read_text()


def test_all_routes(tmp_path, monkeypatch):
    pytest.importorskip("torchrec")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    collection, before, swap, after = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    names = {}
    exec(collection + before + swap, names)
    assert names["collection"].store.export("item")[0].tolist() == [-5, 42]
    model, batch, optimizer = names["model"].eval(), names["batch"], names["optimizer"]
    old = model(batch)[0]["history"]
    torch.testing.assert_close(names["swapped"](batch)[0]["history"], old, atol=0.1, rtol=0)
    assert old.min() > 0.3

    (command,) = re.findall(r"^zch (import-torchrec .*)", PAGE, re.MULTILINE)
    assert CliRunner().invoke(main, command).exit_code == 0
    exec(after, names)
    assert torch.equal(names["pooled"], old)
    optimizer.zero_grad()
    (old - 1).square().mean().backward()
    optimizer.step()
    torch.testing.assert_close(names["tables"](batch)["history"], model(batch)[0]["history"])
