"""After an import, each ID reads the vector that TorchRec's own module gave it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec_imports import MODULE, imported, refusal
from torchrec_models import (
    EDGES,
    POOL,
    SIZE,
    TABLE_OF,
    build,
    call,
    loss_of,
    mc_modules,
    random_ids,
    read,
    singles,
    torchrec,
    trainable,
)

SIGNED = POOL[POOL != 2**63 - 1]  # MCH's mark of an empty slot.


def mch(size, device):
    return mc_modules.MCHManagedCollisionModule(size, device, mc_modules.LRU_EvictionPolicy(), 1)


def noise(rows):
    return rows.data.normal_()


def assert_same_vectors(store, ids, vectors):
    for feature, table in TABLE_OF.items():
        assert torch.equal(store.export(table)[0], ids.sort().values)
        assert torch.equal(store.lookup({table: ids})[table], vectors[feature])


@pytest.mark.parametrize("bags", [True, False])
@pytest.mark.parametrize(("module", "ids", "shared"), [(mch, SIGNED, 1), (None, POOL, 768)])
def test_a_state_dict(module, ids, shared, bags, tmp_path):
    model = build(bags, module=module, init=noise)
    for part in ids.chunk(3):
        call(model, singles(part))
    store, report = imported(model.state_dict(), tmp_path, "--world-size", "3")
    assert store.world_size == 3
    assert_same_vectors(store, ids, read(model, ids)[0])
    empty = SIZE - len(ids) - shared
    assert f"{len(ids)} IDs; left out {empty:,} empty slots and {shared} shared rows" in report
    assert ("input_hash_func" in report) == (module is mch)


def train_on(model, ids):
    vectors = call(model, singles(ids))[0]
    leaves = {feature: v.detach().requires_grad_() for feature, v in vectors.items()}
    loss_of(leaves).backward()
    loss_of(vectors).backward()
    return {feature: leaf.grad for feature, leaf in leaves.items()}


def save_sharded(folder, module, kind, ids):
    model = trainable(True, kind, module=module, init=noise)
    # MCH's eviction needs a GPU. It only resets rows, and these are fresh.
    if module is mch:
        model.module._evict = lambda evictions: None
    for _ in range(2):
        train_on(model, ids)
    state = {"model": model.state_dict(), "optim": model.fused_optimizer.state_dict()}
    dcp.save(state, checkpoint_id=folder)
    return read(model, ids)[0], train_on(model, ids), read(model, ids)[0]


@pytest.mark.parametrize(
    ("module", "kind", "shared"),
    [(mch, torchrec.optim.RowWiseAdagrad, 2), (None, torch.optim.Adagrad, 768)],
)
def test_a_sharded_checkpoint_trains_on(module, kind, shared, on_ranks, tmp_path):
    ids = SIGNED[SIGNED >= 0]  # Sharded, MCH takes no negative IDs.
    before, grads, after = on_ranks(2, save_sharded, tmp_path / "dcp", module, kind, ids)[0]
    store, report = imported(tmp_path / "dcp", tmp_path, "--lr", "0.1")
    assert_same_vectors(store, ids, before)
    assert f"{SIZE - len(ids) - shared:,} empty slots and {shared} shared rows" in report
    store.update({"user": (ids, grads["viewer"]), "item": (ids, grads["seen"] + grads["bought"])})
    found = store.lookup({"user": ids, "item": ids})
    torch.testing.assert_close(found, {"user": after["viewer"], "item": after["seen"]})


def hashed(ids, size=SIZE, buckets=8, **options):
    """Its CPU op cannot insert, so we probe for it. An unknown ID gets its first probe's slot."""
    from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule as Hash

    model = build(
        True, size=size, init=noise, module=lambda *where: Hash(*where, buckets, **options)
    )
    starts, per_bucket = read(model, ids)[1]["seen"].tolist(), size // buckets
    for module in model._managed_collision_collection._managed_collision_modules.values():
        owners = module._hash_zch_identities.data.view(-1)
        for stored, slot in zip(module.input_mapper(ids)[0].tolist(), starts, strict=True):
            while owners[slot] != -1:
                slot += (slot + 1) % per_bucket - slot % per_bucket
            owners[slot] = stored
    return model


@pytest.mark.parametrize(
    ("ids", "options"),
    [
        (torch.cat([EDGES[EDGES != -1], random_ids(3000)]), {}),
        (random_ids(3000) % 2**40, {"input_hash_size": 2**40}),
        (random_ids(300) % 2**40, {"input_hash_size": 2**62}),
        (random_ids(300), {"persist_hash_zch_bucket": False}),
    ],
)
def test_hash_zch(ids, options, tmp_path):
    model = hashed(ids, **options)
    store, report = imported(model.state_dict(), tmp_path)
    assert_same_vectors(store, ids, read(model, ids)[0])
    assert f"left out {SIZE - len(ids):,} empty slots" in report
    assert ("inference_dispatch" in report) == ("persist_hash_zch_bucket" in options)


def test_an_id_in_two_slots_keeps_the_one_that_probing_finds_first(tmp_path):
    ids = random_ids(20_000)
    starts = read(hashed(ids[:1]), ids)[1]["seen"]
    ids = torch.cat([ids[starts == slot][:1] for slot in (5, 767, 1535)])  # Two wrap around.
    model = hashed(ids.repeat(2))
    store, report = imported(model.state_dict(), tmp_path)
    assert_same_vectors(store, ids, read(model, ids)[0])
    assert "3 further slots of repeated IDs" in report


@pytest.mark.parametrize("input_hash_size", [0, 2**40])
def test_hash_zch_that_kept_only_a_part_of_each_id(input_hash_size, tmp_path):
    options = {"input_hash_size": input_hash_size, "inference_dispatch_div_train_world_size": True}
    message = refusal(hashed(random_ids(300) % 2**40, **options).state_dict(), tmp_path)
    assert "inference_dispatch_div_train_world_size" in message
    assert "store.assign" in message


def test_identities_of_32_bits(tmp_path):
    state, key = hashed(POOL[8:]).state_dict(), MODULE.format("user") + "_hash_zch_identities"
    assert "whole 64-bit IDs" in refusal({**state, key: state[key].int()}, tmp_path)
