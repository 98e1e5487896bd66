"""Every error that zch raises. Each message names the table, worker or file, and what to do."""

import inspect
import warnings


class ZchError(Exception):
    """The base of all zch errors."""


class InvalidInput(ZchError, ValueError):
    """An argument or request was refused, and nothing changed."""


class Unavailable(ZchError):
    """A worker or trainer did not answer in time. A write may or may not have happened."""


class OutOfStep(ZchError):
    """The workers do not hold the store, epoch or step that this client expects."""


class Unauthorized(ZchError):
    """A worker refused this client's credentials."""


class OutOfMemory(ZchError):
    """A call needs more memory than there is, and nothing changed."""


class CheckpointError(ZchError):
    """A checkpoint could not be read or written."""


class Moved(OutOfStep):
    """A resize has taken the store to other workers. Clients follow it, so users see none."""


class NotShared(CheckpointError):
    """A worker does not see the caller's checkpoint under its root, so the records are streamed."""


class StreamBroken(Unavailable):
    """A worker went away in the middle of a read, which can be begun again."""


def warn(message: str) -> None:
    """A RuntimeWarning that points at the user's line, however deep in zch and torch we are."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("zch", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
