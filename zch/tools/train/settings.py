"""What a run trains, and how. Flags win over a TOML file, and that over a resumed run's own."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zch import checks, limits
from zch.errors import InvalidInput
from zch.tables import DTYPES, Dtype, Optimizer, Table
from zch.tools.options import OPTIMIZERS, as_choice, check_keys, whole

LABEL_MODELS = ("two-tower", "sparse-nn", "deepfm", "dlrm")
RETRIEVAL_MODELS = ("two-tower", "sasrec")
MODELS = (*LABEL_MODELS, "sasrec")
DENSE_OPTIMIZERS = ("sgd", "adagrad", "adam", "adamw")
# Gradients are of the batch's mean loss, so plain descent needs long strides.
_TABLE_RATES = {"sgd": 10.0, "adagrad": 0.05, "rowwise-adagrad": 0.05, "adam": 0.01, "adamw": 0.01}
_TABLE_RATES |= {"rowwise-adam": 0.01, "ftrl": 0.05}
_FTRL_BETA = 1e-4
_DENSE_RATES = {"sgd": 0.1, "adagrad": 0.02, "adam": 0.003, "adamw": 0.003}


@dataclass(frozen=True)
class Descent:
    """What is None takes the optimizer's default. For Adam, momentum is the first beta."""

    optimizer: str
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None

    def resolved(self, part: str, rates: Mapping[str, float]) -> Optimizer:
        name = checks.one_of(f"the optimizer of {part}", self.optimizer, list(rates))
        options: dict[str, Any] = {"lr": rates[name] if self.lr is None else self.lr}
        if name == "ftrl":
            # Its beta is added to the root of summed squares, which a mean loss keeps far below 1.
            options |= {"beta": _FTRL_BETA, "l2": self.weight_decay or 0.0}
        elif self.weight_decay is not None:
            options["weight_decay"] = self.weight_decay
        if self.momentum is not None and "adam" in name:
            options["betas"] = self.momentum, 0.999
        elif self.momentum is not None and name == "sgd":
            options["momentum"] = self.momentum
        elif self.momentum:
            raise InvalidInput(f"{name}, the optimizer of {part}, has no momentum; use sgd or adam")
        try:
            return OPTIMIZERS[name](**options)
        except InvalidInput as error:
            raise InvalidInput(f"the optimizer of {part}: {error}") from None


@dataclass(frozen=True)
class Settings:
    model: str = "deepfm"
    dim: int = 16
    epochs: int = 1
    batch_size: int = 512
    test_share: float = 0.2
    seed: int = 0
    capacity: int | None = None
    min_count: int = 1
    dtype: Dtype = "float32"
    negatives: int = 1024
    history: int = 50
    dropout: float = 0.5
    tables: Descent = field(default_factory=lambda: Descent("rowwise-adagrad"))
    dense: Descent = field(default_factory=lambda: Descent("adam"))

    def __post_init__(self) -> None:
        checks.one_of("model", self.model, MODELS)
        checks.integer("epochs", self.epochs, 1, 10**6)
        checks.integer("batch_size", self.batch_size, 1, 2**20)
        checks.integer("seed", self.seed, 0, 2**63 - 1)
        checks.integer("dim", self.dim, 1, limits.MAX_DIM)
        checks.real("test_share", self.test_share, low=1e-6, below=1)
        if self.capacity is not None:
            checks.integer("capacity", self.capacity, 1, limits.MAX_CAPACITY)
        checks.integer("min_count", self.min_count, 1, limits.MAX_COUNT)
        checks.one_of("dtype", self.dtype, DTYPES)
        checks.integer("negatives", self.negatives, 1, 2**16)
        checks.integer("history", self.history, 1, 2**11)
        checks.real("dropout", self.dropout, low=0, below=1)
        self.table("any")
        self.dense_optimizer()

    def table(self, name: str) -> Table:
        optimizer = self.tables.resolved("the tables", _TABLE_RATES)
        return Table(
            name,
            self.dim,
            optimizer=optimizer,
            capacity=self.capacity,
            min_count=self.min_count,
            dtype=self.dtype,
        )

    def dense_optimizer(self) -> Optimizer:
        return self.dense.resolved("the dense part", _DENSE_RATES)

    def updated(self, where: str, changes: Mapping[str, Any]) -> "Settings":
        """`changes` has the shape of `dataclasses.asdict`, with only what changes."""
        for name in (name for name in _names(Descent) if name in changes):
            raise InvalidInput(f"{where} has {name} at the top; put it under [tables] or [dense]")
        check_keys(where, changes, _names(Settings))
        changes = {name: as_choice(whole(value)) for name, value in changes.items()}
        for part in changes.keys() & {"tables", "dense"}:
            check_keys(f"[{part}] in {where}", changes[part], _names(Descent))
            before, given = getattr(self, part), dict(changes[part])
            given["optimizer"] = as_choice(given.get("optimizer", before.optimizer))
            # One optimizer's rate or momentum means nothing to another.
            if given["optimizer"] != before.optimizer:
                before = Descent(given["optimizer"])
            changes[part] = dataclasses.replace(before, **given)
        try:
            return dataclasses.replace(self, **changes)
        except InvalidInput as error:
            raise InvalidInput(f"in {where}, {error}") from None


def defaults(has_label: bool) -> Settings:
    """With only positive events, a model needs wider rows and more passes."""
    return Settings() if has_label else Settings("two-tower", dim=64, epochs=3)


def _names(kind: Any) -> list[str]:
    return [option.name for option in dataclasses.fields(kind)]
