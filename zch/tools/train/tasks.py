"""What a run learns: a label if the log has one, and else which item comes next."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from zch.errors import InvalidInput
from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import read_log
from zch.tools.progress import progress_bar
from zch.tools.train.dataset import Dataset
from zch.tools.train.histories import Histories
from zch.tools.train.prediction import LabelTrainer
from zch.tools.train.retrieval import SequenceTrainer, TwoTowerTrainer
from zch.tools.train.settings import LABEL_MODELS, RETRIEVAL_MODELS, Settings
from zch.tools.train.trainer import Data, Trainer


def trainer_for(log: LogSpec, settings: Settings, given: Iterable[str]) -> type[Trainer[Any]]:
    """Refuses a model that does not fit the log, and `given` settings that it would ignore."""
    model = settings.model
    kind: type[Trainer[Any]]
    if log.label is not None:
        if model not in LABEL_MODELS:
            raise InvalidInput(f"{model} retrieves items and predicts no label; leave out --label")
        kind, unused = LabelTrainer, {"negatives", "history", "dropout"}
    elif model not in RETRIEVAL_MODELS:
        raise InvalidInput(
            f"{model} predicts a label; name its column with --label, or retrieve items with "
            f"--model {' or '.join(RETRIEVAL_MODELS)}"
        )
    elif len(log.ids) < 2:
        raise InvalidInput(
            "name the column to predict with --label; or, to retrieve items, give --ids the user's "
            "column first and the item's last"
        )
    elif model == "two-tower":
        kind, unused = TwoTowerTrainer, {"test_share", "history", "dropout"}
    elif log.time is None:
        raise InvalidInput("sasrec learns the order of events; name their times with --time")
    elif len(log.ids) > 2 or log.dense:
        raise InvalidInput(
            "sasrec reads only the user, the item and the time; leave the other columns out of "
            "--ids and --dense, or use --model two-tower"
        )
    else:
        kind, unused = SequenceTrainer, {"test_share"}
    for name in sorted(unused.intersection(given)):
        why = ", which tests on each user's last event" * (name == "test_share")
        raise InvalidInput(
            f"--{name.replace('_', '-')} means nothing to {model} "
            f"{'without' if log.label is None else 'with'} --label{why}; leave it out"
        )
    return kind


@contextlib.contextmanager
def dataset(log: LogSpec, settings: Settings, quiet: bool = False) -> Iterator[Data]:
    with tempfile.TemporaryDirectory(prefix="zch-train-") as directory:
        with progress_bar("reading", quiet=quiet) as progress:
            events, by_time = read_log(log, progress), log.time is not None
            data: Data
            if log.label is None:
                data = Histories(events, by_time, settings.seed)
            else:
                data = Dataset(events, Path(directory), settings.test_share, by_time, settings.seed)
        yield data
