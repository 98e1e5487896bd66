"""What the commands share: options and a progress bar."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def worker_options(world_size_variables: list[str], port_help: str) -> Callable[[F], F]:
    """The options that `zch-server` and `zch serve` have in common."""

    def option(flag: str, text: str, **settings: Any) -> Callable[[F], F]:
        settings.setdefault("envvar", "ZCH_" + flag[2:].upper().replace("-", "_"))
        return click.option(flag, help=text, show_envvar=True, **settings)

    options = [
        option(
            "--world-size",
            "The number of workers, which divides 768.",
            type=int,
            default=1,
            envvar=world_size_variables,
        ),
        option("--host", "The address to listen on.", default="127.0.0.1"),
        option("--port", port_help, type=click.IntRange(0, 65535), default=50051),
        option("--device", "Where the rows live.", default="cpu"),
        option(
            "--checkpoint",
            "Start from this checkpoint, of any world size.",
            type=click.Path(),
        ),
    ]

    def decorate(command: F) -> F:
        for add in reversed(options):
            command = add(command)
        return command

    return decorate


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to tell of (bytes done, total). It draws only on a terminal."""
    from tqdm import tqdm  # Workers import this module, and have no use for it.

    with tqdm(desc=label, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
