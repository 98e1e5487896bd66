"""However a module got into its model and is called, evicted rows are reset, or it says why not."""

import copy
import pickle
import weakref

import pytest
import torch
from torchrec_models import (
    CPU,
    POOL,
    START,
    TINY,
    build,
    call,
    mc_embedding_modules,
    mc_modules,
    read,
    rivals,
    singles,
)

import zch
from zch.torchrec import ZchManagedCollisionModule, mix_ids

FIRST, SECOND, _ = rivals()


def filled(model):
    call(model, singles(FIRST))
    for weight in model.parameters():
        weight.data.fill_(9)
    return model


def is_reset(model):
    return all((rows == START).all() for rows in read(model, SECOND)[0].values())


def modules_of(model):
    return model._managed_collision_collection._managed_collision_modules


@pytest.mark.parametrize(
    "admit",
    [
        lambda model: model.forward,
        lambda model: model.lookup_remapped_lengths_mask,
        lambda model: model._managed_collision_collection,
        lambda model: model._managed_collision_collection.forward,
        torch.inference_mode(),
    ],
)
def test_each_way_to_admit(admit):
    model = filled(build(True, size=TINY))
    admit(model)(singles(SECOND))
    assert is_reset(model)
    call(model, singles(FIRST))
    assert (read(model, FIRST)[1]["seen"] % 2 == 0).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_resets_its_own_rows(duplicate):
    model = filled(build(True, size=TINY))
    twin = duplicate(model)
    twin.forward(singles(SECOND))
    assert is_reset(twin)
    assert all((weight == 9).all() for weight in model.parameters())


def test_a_module_does_not_keep_its_model_alive():
    model = filled(build(True, size=TINY))
    modules, alive = modules_of(model), weakref.ref(model)
    del model
    assert alive() is None
    again = filled(build(True, size=TINY, module=lambda *_: modules.pop(next(iter(modules)))))
    call(again, singles(SECOND))
    assert is_reset(again)


def test_a_module_that_replaces_one_of_ours():
    model = build(True, size=TINY)
    modules_of(model)["item"] = ZchManagedCollisionModule(TINY, CPU)
    call(filled(model), singles(SECOND))
    assert is_reset(model)


def test_a_module_put_into_a_collection_that_had_none_of_ours():
    def mch(size, device):
        return mc_modules.MCHManagedCollisionModule(size, CPU, mc_modules.LRU_EvictionPolicy(), 1)

    model = build(True, size=TINY, module=mch)
    for table in ("item", "user"):
        modules_of(model)[table] = ZchManagedCollisionModule(TINY, CPU)
    with pytest.raises(zch.InvalidInput, match="Build the ManagedCollisionCollection with"):
        call(model, singles(FIRST))
    configs = model._managed_collision_collection.embedding_configs()
    model._managed_collision_collection = mc_modules.ManagedCollisionCollection(
        dict(modules_of(model)), configs
    )
    call(filled(model), singles(SECOND))
    assert is_reset(model)


def test_a_shared_module():
    one, model = ZchManagedCollisionModule(TINY, CPU), build(True, size=TINY)
    theirs = iter(modules_of(model).values())
    for module in (lambda *_: one, lambda *_: next(theirs)):
        with pytest.raises(zch.InvalidInput, match="a module of its own"):
            call(build(True, size=TINY, module=module), singles(FIRST))


def test_a_shared_collection_resets_the_tables_of_each_holder():
    model = build(True, size=TINY)
    other = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
        copy.deepcopy(model._embedding_module), model._managed_collision_collection, True
    )
    filled(other)
    call(filled(model), singles(SECOND))
    assert is_reset(model)
    assert is_reset(other)


def test_a_bare_collection_warns_and_tells_the_slots():
    collection = build(True, size=TINY)._managed_collision_collection
    collection(singles(FIRST))
    with pytest.warns(Warning, match=r"cannot reset their rows.*evict\(\)"):
        collection(singles(SECOND))
    assert torch.equal(collection.evict()["item"], torch.arange(0, TINY, 2))


def test_mixed_ids_are_not_mixed_again():
    plain, premixed = (
        build(True, need_preprocess=need)._managed_collision_collection for need in (True, False)
    )
    slots = premixed.forward(mix_ids(singles(POOL))).values()
    assert torch.equal(slots, plain(singles(POOL)).values())
