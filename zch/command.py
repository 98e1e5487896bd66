"""The base of every command."""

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
