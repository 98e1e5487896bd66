"""Looks at the TorchRec modules that ours is put into.

TorchRec tells a collision module nothing of them, yet some of their settings would give wrong rows
with no error. So one hook sees each submodule being assigned, and acts where it holds ours.
"""

import functools
import gc
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection, ManagedCollisionModule

from zch.errors import InvalidInput
from zch.torchrec.holders import holders_of, tie
from zch.torchrec.resets import forget_at_next_step, renew_rows

_COLLECTION = "_managed_collision_collection"
_kinds: set[type] = set()


class Place(NamedTuple):
    """Where a module sits in an unsharded ManagedCollisionCollection."""

    collection: Any
    table: str

    def reset(self, slots: torch.Tensor) -> bool:
        """TorchRec would leave a victim's row to its successor. False if no table is known."""
        wrappers = holders_of(self.collection)
        for weight in {_weight_of(each._embedding_module, self.table) for each, _ in wrappers}:
            renew_rows(weight, slots, self.collection._table_name_to_config[self.table].init_fn)
            forget_at_next_step(weight, slots)
        return bool(wrappers)


def watch(kind: type) -> None:
    _kinds.add(kind)
    _register()


@functools.cache
def _register() -> None:
    register_module_module_registration_hook(_on_assignment)


def _ours(modules: Any) -> dict[str, Any]:
    return {table: module for table, module in modules.items() if type(module) in _kinds}


def _on_assignment(parent: torch.nn.Module, name: str, child: Any) -> None:
    if type(child) in _kinds and isinstance(parent, torch.nn.ModuleDict):
        former = parent._modules.get(name)
        if isinstance(former, ManagedCollisionModule) and type(former) not in _kinds:
            vars(parent)["_zch_swapped"] = True
        tie(parent, name, child)
    elif name == "_managed_collision_modules" and isinstance(parent, ManagedCollisionCollection):
        if _ours(child):
            tie(parent, name, child)
    elif name == _COLLECTION and (ours := _ours(getattr(child, "_managed_collision_modules", {}))):
        if isinstance(parent, BaseManagedCollisionEmbeddingCollection):
            tie(parent, name, child)
        elif hasattr(child, "_table_name_to_parameter_sharding"):
            _check_sharded(child)
            vars(parent)["_evict"] = functools.partial(_evict_sharded, parent)
            for module in ours.values():
                module._reset_by_shard = True
    elif name == "module" and isinstance(parent, DistributedDataParallel):
        for module in _ours(dict(child.named_modules())).values():
            module._replicated = not module._sharded and parent.process_group.size() > 1


def place_of(module: torch.nn.Module, label: str) -> Place | None:
    """Looked up at each call, as modules are swapped, copied and reused."""
    if len(_places(module)) > 1:
        gc.collect()  # A model that was dropped may linger in a cycle.
    places = _places(module)
    if len(places) > 1:
        raise InvalidInput(
            f"{label} serves the tables {sorted(place.table for place in places)} at once, so one "
            "would evict the other's IDs. Give each table of each collection a module of its own"
        )
    if places:
        _check_order(*places[0])
        return places[0]
    if any("_zch_swapped" in vars(modules) for modules, _ in holders_of(module)):
        raise InvalidInput(
            f"{label} was put into a finished collection, so it cannot find its table to reset "
            "evicted rows. Build the ManagedCollisionCollection with the module in it"
        )
    return None


def _places(module: torch.nn.Module) -> list[Place]:
    return [
        Place(collection, table)
        for modules, table in holders_of(module)
        for collection, _ in holders_of(modules)
    ]


def _check_order(collection: Any, table: str) -> None:
    modules = collection._managed_collision_modules
    # Once for a call of the collection, and not once for each of its tables.
    if table == next(name for name, module in modules.items() if type(module) in _kinds):
        tables = [config.name for config in collection.embedding_configs()]
        if list(modules) != tables:
            raise InvalidInput(
                f"TorchRec pairs collision modules with tables by position; list them as {tables}"
            )


def _check_sharded(collection: Any) -> None:
    if getattr(collection, "_use_index_dedup", False):
        raise InvalidInput(
            "use_index_dedup assumes bounded IDs, and zch's take all 64 bits; make the "
            "EmbeddingCollectionSharder without it"
        )
    if hasattr(collection._env, "sharding_pg"):
        raise InvalidInput(
            "under DMPCollection each replica would give an ID another slot; use "
            "DistributedModelParallel, or zch's workers"
        )


def _evict_sharded(wrapper: Any, evictions: dict[str, torch.Tensor | None]) -> None:
    """In place of TorchRec's own, which fails on a CPU and with the dense kernel, and forgets the
    state of no optimizer but row-wise Adagrad. It is left the kernels that cache rows.
    """
    collection, others = getattr(wrapper, _COLLECTION), dict(evictions)
    for table in _ours(collection._managed_collision_modules):
        kernel = collection._table_name_to_parameter_sharding[table].compute_kernel
        if kernel not in ("dense", "fused") or (slots := others.pop(table, None)) is None:
            continue
        weight = _weight_of(wrapper._embedding_module, table)
        renew_rows(weight, slots, collection._table_name_to_config[table].init_fn)
        if kernel == "dense":
            forget_at_next_step(weight, slots)
        else:
            op, position = wrapper._table_to_tbe_and_index[table]
            for by_table in op.split_optimizer_states()[int(position) :][:1]:
                for state in by_table:
                    if state.shape[:1] == weight.shape[:1]:
                        state[slots] = 0
    type(wrapper)._evict(wrapper, others)


def _weight_of(tables: Any, name: str) -> torch.Tensor:
    bags = getattr(tables, "embedding_bags", None)
    weight: torch.Tensor = (tables.embeddings if bags is None else bags)[name].weight
    return weight
