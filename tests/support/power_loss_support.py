"""Runs a job over `FaultyFiles`, and stops it at every point."""

import contextlib
import itertools
from unittest import mock

from zch.checkpoint.local import LOCAL, LocalFiles

_CHANGING = {"open", "lock", "write", "resize", "sync", "rename", "delete"}
_CHANGING |= {"make_directory", "sync_directory"}


@contextlib.contextmanager
def mounted(files):
    """Inside, `files` is the local disk to all of zch, so the public calls can be tested."""
    calls = {name: getattr(files, name) for name in vars(LocalFiles) if not name.startswith("_")}
    with mock.patch.dict(vars(LOCAL), calls):
        yield files


def kills_during(job, files, progress=lambda: None):
    """Runs `job(files)`. Gives what a kill leaves before each change, and at the end.

    Each comes with a name for the point, and with what `progress()` said there.
    """
    points = []

    def before(call, path):
        if call in _CHANGING:
            points.append((f"before {call} {path.name}", files.after_kill(), progress()))

    files.before = before
    job(files)
    files.heal()
    return [*points, ("at the end", files.after_kill(), progress())]


def failures(files, for_good, **options):
    """Copies of `files` that fail at their first call, their second and so on, while one does.

    Each comes with the list of its failed calls.
    """
    for number in itertools.count():
        copy = files.after_kill()
        failed = copy.fail(number, for_good, **options)
        yield copy, failed
        if not failed:
            assert number, "the job made no call"
            return


@contextlib.contextmanager
def noting(point):
    """Says where the fault was, if the block fails."""
    try:
        yield
    except BaseException as error:
        error.add_note(f"the fault: {point}")
        raise
