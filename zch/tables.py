"""What a user declares about a table."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeAlias, get_args

from zch import checks, limits
from zch.checks import show
from zch.custom_optimizers import Custom, described
from zch.errors import InvalidInput
from zch.init import Normal, Uniform, Zeros
from zch.optim import FTRL, SGD, Adagrad, Adam, AdamW, RowwiseAdagrad, RowwiseAdam

FusedOptimizer: TypeAlias = SGD | Adagrad | RowwiseAdagrad | Adam | AdamW | RowwiseAdam | FTRL
Optimizer: TypeAlias = FusedOptimizer | Custom
Initializer: TypeAlias = Uniform | Normal | Zeros
Eviction: TypeAlias = Literal["lru", "lfu"] | None
Dtype: TypeAlias = Literal["float32", "bfloat16"]
Tables: TypeAlias = Mapping[str, "Table"]

EVICTIONS: tuple[Eviction, ...] = ("lru", "lfu", None)
DTYPES: tuple[Dtype, ...] = get_args(Dtype)


@dataclass(frozen=True)
class Table:
    """A named set of rows of `dim` floats, one per ID.

    Args:
        capacity: So many distinct IDs are sure to fit. None lets the table grow.
        eviction: Who leaves a full bucket: the least recently ("lru") or least often ("lfu")
            updated ID. With None, the new ID is rejected.
        ttl: A record that is not updated for more ticks of the clock than this is gone.
        min_count: An ID gets a row once it has occurred so often in updates.
        dtype: How the weights are kept. With "bfloat16" an update is computed in float32, and
            rounded stochastically. Lookups give float32, and the optimizer's state stays that.
    """

    name: str
    dim: int
    _: KW_ONLY
    optimizer: Optimizer = field(default_factory=RowwiseAdagrad)
    init: Initializer = field(default_factory=Uniform)
    capacity: int | None = None
    eviction: Eviction = "lru"
    ttl: int | None = None
    min_count: int = 1
    dtype: Dtype = "float32"

    def __post_init__(self) -> None:
        name = self.name
        if not (
            isinstance(name, str) and 0 < len(name) <= limits.MAX_NAME_LENGTH and name.isprintable()
        ):
            raise InvalidInput(
                f"a table's name must be 1 to {limits.MAX_NAME_LENGTH} printable characters, "
                f"not {show(name)}"
            )
        for option, high, optional in (
            ("dim", limits.MAX_DIM, False),
            ("capacity", limits.MAX_CAPACITY, True),
            ("ttl", limits.MAX_CLOCK, True),
            ("min_count", limits.MAX_COUNT, False),
        ):
            if (value := getattr(self, option)) is not None or not optional:
                value = checks.integer(f"table {name!r}: {option}", value, 1, high)
                object.__setattr__(self, option, value)
        checks.one_of(f"table {name!r}: eviction", self.eviction, EVICTIONS)
        checks.one_of(f"table {name!r}: dtype", self.dtype, DTYPES)
        for option, kinds, example in (
            ("optimizer", Optimizer, "zch.optim.Adagrad(lr=0.1)"),
            ("init", Initializer, "zch.init.Normal(std=0.01)"),
        ):
            if option == "optimizer" and isinstance(self.optimizer, Custom):
                described(self.optimizer, self.dim)
            elif type(getattr(self, option)) not in get_args(kinds):
                raise InvalidInput(
                    f"table {name!r}: {option} must be a value such as {example}, "
                    f"not {show(getattr(self, option))}"
                )


def by_name(tables: Iterable[Table]) -> dict[str, Table]:
    if isinstance(tables, Mapping):
        tables = tables.values()
    if isinstance(tables, str) or not isinstance(tables, Iterable):
        raise InvalidInput(f"tables must be a list of zch.Table, not {show(tables)}")
    named: dict[str, Table] = {}
    for table in tables:
        if not isinstance(table, Table):
            raise InvalidInput(f"tables must be a list of zch.Table, but it holds {show(table)}")
        if table.name in named:
            raise InvalidInput(f"two tables are named {table.name!r}; give each its own name")
        named[table.name] = table
        if len(named) > limits.MAX_TABLES:
            raise InvalidInput(
                f"a store has at most {limits.MAX_TABLES:,} tables; let features share tables"
            )
    return named


def find_table(tables: Tables, name: object) -> Table:
    if isinstance(name, str) and name in tables:
        return tables[name]
    close = difflib.get_close_matches(str(name)[: limits.MAX_NAME_LENGTH], tables, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the store has {show(sorted(tables))}"
    raise InvalidInput(f"there is no table {show(name)}; {hint}")
