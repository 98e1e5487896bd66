"""Turns blocks of cells into events, and gives a bad cell's error its place."""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from zch.checks import show
from zch.errors import InvalidInput, warn
from zch.tools.logs.cells import BadCell, Block, texts_in
from zch.tools.logs.events import Events, LogSpec
from zch.tools.logs.id_cells import IdParser
from zch.tools.logs.list_hints import likely_list
from zch.tools.logs.names import positions_of
from zch.tools.logs.number_cells import EventLabels, NumberParser, dense_of, labels_of
from zch.tools.logs.parts import blocks_of
from zch.tools.logs.time_cells import TimeParser

T = TypeVar("T")


class BlockParser:
    """For the blocks of one log: it keeps what it learns of decimal marks and dates."""

    def __init__(self, spec: LogSpec, files: Sequence[Path], separator: str | None) -> None:
        self._spec, self._files, self._events = spec, files, EventLabels(spec.positive)
        # The columns whose cells may yet turn out to be lists with another separator.
        self._watched = [
            n for n in spec.ids if spec.list_separator and not positions_of(n, spec.text_ids)
        ]
        self._ids = {n: IdParser(spec, bool(positions_of(n, spec.text_ids))) for n in spec.ids}
        ahead = {name: functools.partial(self._texts, name) for name in spec.wanted}
        self._numbers = {n: NumberParser(spec.decimal, separator, ahead[n]) for n in spec.wanted}
        if spec.time is not None:
            self._times = TimeParser(spec.time_format, self._numbers[spec.time], ahead[spec.time])

    def _texts(self, name: str) -> Iterable[str]:
        """A pass of its own, so that a cell's meaning does not depend on where blocks end."""
        return texts_in(block.cells[name] for _, block in blocks_of(self._spec, self._files))

    def __call__(self, file: Path, block: Block) -> Events:
        spec, rows = self._spec, len(block.places)

        def column(name: str, parse: Callable[..., T], *more: Any) -> T:
            try:
                return parse(block.cells[name], *more)
            except BadCell as error:
                place = f"{block.unit} {block.places[error.row]}, column {show(name)}"
                raise InvalidInput(f"{file}, {place}: {error}") from None

        ids = {name: column(name, parse) for name, parse in self._ids.items()}
        self._warn_of_lists(file, block)
        labels = np.zeros(rows, np.float32)
        if spec.label is not None and spec.positive:
            labels = column(spec.label, self._events)
        elif spec.label is not None:
            labels = column(spec.label, labels_of, self._numbers[spec.label], spec.positive_from)
        dense = np.empty((rows, len(spec.dense)), np.float32)
        for index, name in enumerate(spec.dense):
            dense[:, index] = column(name, dense_of, self._numbers[name])
        times = np.zeros(rows) if spec.time is None else column(spec.time, self._times)
        return Events(ids, labels, dense, times)

    def _warn_of_lists(self, file: Path, block: Block) -> None:
        for name in list(self._watched):
            if found := likely_list(block.cells[name], self._spec.list_separator):
                self._watched.remove(name)
                separator = "space" if found[0] == " " else repr(found[0])
                warn(
                    f"{file}, column {show(name)}: cells such as {show(found[1])} are each read as "
                    f"one ID. If they are lists, pass --list-separator {separator}; if not, "
                    "--list-separator none ends this warning"
                )

    def warn_of_unseen_labels(self) -> None:
        for name in self._events.unseen:
            warn(f"--positive names {show(name)}, which no row of {self._spec.path} has; check it")
