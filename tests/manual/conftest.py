import os

import pytest


@pytest.fixture(autouse=True)
def _as_a_newcomer(tmp_path, monkeypatch):
    """In an empty folder, with no settings from the environment."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("ZCH_", "RANK", "LOCAL_", "WORLD_SIZE")):
            monkeypatch.delenv(name)
