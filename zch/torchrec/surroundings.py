"""Looks at the TorchRec modules that ours is put into.

TorchRec tells a collision module nothing of them, yet some of their settings would give wrong rows
with no error. So one hook sees each submodule being assigned, and acts where it holds ours.
"""

import functools
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import ManagedCollisionCollection

from zch.errors import InvalidInput
from zch.torchrec.resets import forget_at_next_step, renew_rows

_COLLECTION = "_managed_collision_collection"
_kinds: set[type] = set()


def watch(kind: type) -> None:
    _kinds.add(kind)
    _register()


@functools.cache
def _register() -> None:
    register_module_module_registration_hook(_on_assignment)


def _ours(modules: Any) -> dict[str, Any]:
    return {table: module for table, module in modules.items() if type(module) in _kinds}


def _on_assignment(parent: torch.nn.Module, name: str, child: Any) -> None:
    if name == "_managed_collision_modules" and isinstance(parent, ManagedCollisionCollection):
        if _ours(child):
            parent.register_forward_pre_hook(_before_remapping)
    elif name == _COLLECTION and _ours(getattr(child, "_managed_collision_modules", {})):
        if isinstance(parent, BaseManagedCollisionEmbeddingCollection):
            parent.register_forward_pre_hook(_before_lookup)
            parent.register_forward_hook(_after_lookup, always_call=True)
        elif hasattr(child, "_table_name_to_parameter_sharding"):
            _check_sharded(child)
            vars(parent)["_evict"] = functools.partial(_evict_sharded, parent)
    elif name == "module" and isinstance(parent, DistributedDataParallel):
        for module in _ours(dict(child.named_modules())).values():
            module._replicated = not module._sharded and parent.process_group.size() > 1


def _before_remapping(collection: Any, inputs: Any) -> None:
    modules = collection._managed_collision_modules
    tables = [config.name for config in collection.embedding_configs()]
    if list(modules) != tables:
        raise InvalidInput(
            f"TorchRec pairs collision modules with tables by position; list them as {tables}"
        )
    # Unsharded, TorchRec ignores need_preprocess. An ID must get the same slot either way.
    for module in _ours(modules).values():
        module._premixed = not collection.need_preprocess


def _before_lookup(wrapper: Any, inputs: Any) -> None:
    """Unsharded, TorchRec leaves a victim's row to its successor. We reset it before it is read."""
    collection, tables = getattr(wrapper, _COLLECTION), wrapper._embedding_module

    def reset(*_: Any) -> None:
        for table, module in _ours(collection._managed_collision_modules).items():
            if (slots := module.evict()) is not None:
                weight = _weight_of(tables, table)
                renew_rows(weight, slots, collection._table_name_to_config[table].init_fn)
                forget_at_next_step(weight, slots)

    # Only for this call, so that a copy of the model never resets the original's rows.
    if collection.training:
        wrapper._zch_reset = collection.register_forward_hook(reset)


def _after_lookup(wrapper: Any, inputs: Any, output: Any) -> None:
    if (handle := vars(wrapper).pop("_zch_reset", None)) is not None:
        handle.remove()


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
