"""From TorchRec's table configs to zch's tables and features."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torchrec.modules.embedding_configs import DataType

from zch.checks import show
from zch.errors import InvalidInput, warn
from zch.init import Normal, Uniform, Zeros
from zch.optim import RowwiseAdagrad
from zch.store import Store, distributed_rank
from zch.tables import Dtype, Initializer, Optimizer, Table, find_table


class Output(NamedTuple):
    name: str  # TorchRec's: the key, or key@table if several tables read that key.
    key: str
    config: Any


def checked_configs(configs: Any, kind: type) -> list[Any]:
    given = list(configs) if isinstance(configs, Sequence) else []
    if not given or not all(isinstance(config, kind) for config in given):
        raise InvalidInput(f"tables must be a list of {kind.__name__}, not {show(configs)}")
    for name, uses in collections.Counter(config.name for config in given).items():
        if uses > 1:
            raise InvalidInput(f"two tables are named {name!r}; give each its own name")
    for config in given:
        # TorchRec's collections fill this in too, and its models read it.
        config.feature_names = config.feature_names or [config.name]
        if len(set(config.feature_names)) < len(config.feature_names):
            raise InvalidInput(f"table {config.name!r} names a feature twice; name each once")
    return given


def outputs_of(configs: Sequence[Any]) -> list[Output]:
    """In TorchRec's order."""
    uses = collections.Counter(key for config in configs for key in config.feature_names)
    return [
        Output(f"{key}@{config.name}" if uses[key] > 1 else key, key, config)
        for config in configs
        for key in config.feature_names
    ]


def store_for(
    configs: Sequence[Any], store: Any, optimizer: Optimizer | None, device: Any
) -> Store:
    """The given one, once it is checked, or a new one."""
    if store is None:
        tables = [_table(config, optimizer or RowwiseAdagrad()) for config in configs]
        group = torch.distributed.group.WORLD if distributed_rank().trainers > 1 else None
        return Store(tables, device=device, group=group)
    if not isinstance(store, Store):
        raise InvalidInput(
            f"store must be a zch.Store, not {show(store)}; pass TorchRec's other arguments by name"
        )
    if optimizer is not None:
        raise InvalidInput("the store's tables have their optimizers; leave optimizer out")
    for config in configs:
        if (dim := find_table(store.tables, config.name).dim) != config.embedding_dim:
            raise InvalidInput(
                f"table {config.name!r} has dim {dim} in the store, and embedding_dim "
                f"{config.embedding_dim} in its config; give both the same"
            )
    return store


def device_for(device: Any) -> torch.device:
    """TorchRec's tables are built on the meta device, to be placed later. A store needs a place."""
    if (chosen := torch.device(device or "cpu")).type != "meta":
        return chosen
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _table(config: Any, optimizer: Optimizer) -> Table:
    if config.data_type not in (DataType.FP32, DataType.BF16):
        warn(f"table {config.name!r} has data_type {config.data_type}, but zch keeps it in float32")
    dtype: Dtype = "bfloat16" if config.data_type == DataType.BF16 else "float32"
    return Table(
        config.name,
        config.embedding_dim,
        optimizer=optimizer,
        init=_initializer(config),
        dtype=dtype,
    )


def _initializer(config: Any) -> Initializer:
    """An initial vector is a function of the ID, so only torch's own distributions carry over."""
    given = functools.partial(config.init_fn)
    options = given.keywords
    if given.func is torch.nn.init.uniform_:
        return Uniform(options.get("a", 0.0), options.get("b", 1.0))
    if given.func is torch.nn.init.normal_:
        return Normal(options.get("mean", 0.0), options.get("std", 1.0))
    if given.func is torch.nn.init.zeros_:
        return Zeros()
    instead = Uniform(config.get_weight_init_min(), config.get_weight_init_max())
    warn(
        f"table {config.name!r} has an init_fn that zch cannot follow, so its rows start from "
        f"{instead}. For others, pass a store whose Table has an init"
    )
    return instead
