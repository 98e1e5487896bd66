"""The base of every command, and how one that was launched ends with its launcher."""

import os
import threading
from collections.abc import Callable
from typing import Any

import click

from zch.errors import ZchError


class Command(click.Command):
    """Ends on one message and a non-zero status, with no traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["context_settings"] = {"help_option_names": ["-h", "--help"], "show_default": True}
        super().__init__(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects.
        except (ZchError, OSError) as error:
            raise click.ClickException(str(error)) from None


def at_end_of_input(stop: Callable[[], object]) -> None:
    """The launcher holds the pipe's other end, so this works even if it is killed outright."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        stop()

    threading.Thread(target=watch, daemon=True).start()
