"""What `zch inspect`, `zch verify` and `zch-reshard` print and import."""

import contextlib
import json
import os
import pty
import subprocess
import termios

import pytest
from checkpoint_support import COMMANDS, EXTRA, output_of, run, small_store, varied_store

import zch

VERIFY, INSPECT = ["zch", "verify"], ["zch", "inspect"]
RESHARD = ["zch-reshard", "--to-world-size=3"]


def test_inspect_and_verify_agree_with_the_store(tmp_path):
    store = varied_store()
    store.save(tmp_path)
    rows = {name: stats.rows for name, stats in store.stats().items()}

    report = json.loads(output_of(*INSPECT, tmp_path, "--json"))
    assert (report["step"], report["world_size"], report["digest"]) == (5, 4, store.digest())
    assert {name: table["rows"] for name, table in report["tables"].items()} == rows

    lines = [line.split() for line in output_of(*INSPECT, tmp_path).splitlines()]
    assert ["digest", store.digest()] in lines
    assert ["lfu", f"{rows['lfu']:,}", "2", "2", "AdamW"] in lines

    assert output_of(*VERIFY, tmp_path) == f"{tmp_path} is whole: step 5, digest {store.digest()}\n"


def test_inspect_takes_addresses_that_are_longer_than_a_file_name(tmp_path, start_workers):
    store = small_store()
    store.save(tmp_path)
    addresses = ("," + " " * 300).join(start_workers(2, checkpoint=tmp_path).addresses)
    assert json.loads(output_of(*INSPECT, addresses, "--json"))["digest"] == store.digest()


def test_a_directory_whose_name_is_not_utf_8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9")
    try:
        path.mkdir()
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    small_store().save(path, extra=EXTRA)
    strict = {**os.environ, "PYTHONIOENCODING": "utf-8:strict"}
    assert "world size 3" in output_of(*RESHARD, path, env=strict)
    assert "is whole" in output_of(*VERIFY, path, env=strict)
    assert zch.load_extra(path) == EXTRA


@pytest.mark.parametrize(("command", "label"), [(RESHARD, "resharding"), (VERIFY, "verifying")])
def test_a_terminal_shows_progress_to_the_end(tmp_path, command, label):
    small_store().save(tmp_path)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    every_update = {**os.environ, "TQDM_MININTERVAL": "0", "TQDM_MINITERS": "1"}
    line = [COMMANDS / command[0], *command[1:], tmp_path]
    with subprocess.Popen(line, stdout=theirs, stderr=theirs, env=every_update) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert process.returncode == 0
    assert f"{label}: 100%" in shown.decode()


@pytest.mark.parametrize("command", [RESHARD, VERIFY, INSPECT], ids=" ".join)
def test_torch_is_never_imported(tmp_path, command):
    small_store().save(tmp_path, extra=EXTRA)
    result = run(*command, tmp_path, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "numpy" in imported
    assert "torch" not in imported
