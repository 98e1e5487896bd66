"""Imports a package that an install of zch may lack."""

import importlib
import importlib.util
from types import ModuleType

from zch.errors import InvalidInput

TRAIN_EXTRA = "run pip install 'zch[train]'"


def require(module: str, needed_by: str, remedy: str) -> ModuleType:
    """Tells a missing package from one that fails to import, and shows that failure."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        raise InvalidInput(f"{needed_by} needs {package}, which is not installed; {remedy}")
    try:
        return importlib.import_module(module)
    except Exception as error:  # A shared library that does not load raises OSError, for one.
        raise InvalidInput(
            f"{needed_by} needs {package}, which is installed but fails to import "
            f"({causes(error)}). Uninstall it, and then {remedy}"
        ) from error


def causes(error: BaseException) -> str:
    """The error and what it was raised from: torch's names a library, and only its cause why."""
    own = f"{type(error).__name__}: {error}"
    return own if error.__cause__ is None else f"{own}; from {causes(error.__cause__)}"
