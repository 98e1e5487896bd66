"""A worker whose name comes to resolve to another address is found there, as a pod's must be."""

import json
import subprocess
import sys

import moving_worker
import pytest
from churn import embedded
from processes import PATIENCE

PRIVATE = ["unshare", "--map-root-user", "--net", "--mount"]


@pytest.mark.slow
def test_it_is_found_within_two_seconds(tmp_path):
    if subprocess.run(["env", *PRIVATE, "ip", "link"], capture_output=True).returncode:
        pytest.skip("it needs unshare, ip and the right to make namespaces")
    embedded(1).save(tmp_path / "ckpt")
    command = [*PRIVATE, sys.executable, moving_worker.__file__, tmp_path / "ckpt", tmp_path]
    seconds = json.loads(subprocess.check_output(command, timeout=2 * PATIENCE))
    # The old address refuses, also with no name for a while, or is silent. Or there was none.
    assert seconds.keys() == {"dead", "gone", "silent", "new"}
    assert all(0 < delay < 2 for delay in seconds.values()), seconds
