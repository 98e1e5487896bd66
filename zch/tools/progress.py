"""The one progress bar."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(
    label: str, unit: str = "B", quiet: bool = False
) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to tell of (done, total). It draws only on a terminal."""
    from tqdm import tqdm  # Workers may import this module, and have no use for it.

    with tqdm(desc=label, unit=unit, unit_scale=True, leave=False, disable=quiet or None) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
