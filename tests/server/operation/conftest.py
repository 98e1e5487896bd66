import os

import pytest


@pytest.fixture(autouse=True, scope="module")
def _no_settings_from_the_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("ZCH_", "RANK", "LOCAL_", "WORLD_SIZE")):
                patch.delenv(name)
        yield
