"""The collision module on its own: mixing, devices and copies."""

import copy
import pickle

import pytest
import torch
from torchrec_models import (
    CPU,
    POOL,
    SIZE,
    batch,
    build,
    call,
    random_ids,
    read,
    singles,
    torchrec,
)

import zch
from zch.torchrec import ZchManagedCollisionModule, mix_ids
from zch.torchrec.mixing import mix, unmix


def slots_of(module, ids):
    feature = torchrec.JaggedTensor(ids, lengths=torch.tensor([len(ids)]))
    return module({"f": feature})["f"].values()


def test_the_mix_is_the_native_one_and_can_be_undone():
    ids = torch.cat([POOL, random_ids(10_000)])
    assert [value % 2**64 % 768 for value in mix(ids).tolist()] == zch.bucket_of(ids).tolist()
    assert mix(torch.tensor([1])).item() == 0x5692161D100B05E5
    assert torch.equal(unmix(mix(ids)), ids)
    assert torch.equal(mix(ids.view(torch.uint64)), mix(ids))


def test_mix_ids_leaves_other_features_and_its_input_alone():
    features = batch(0, 0, weighted=True)
    mixed, same = mix_ids(features, ["bought"]), batch(0, 0, weighted=True)
    assert torch.equal(mixed["bought"].values(), mix(same["bought"].values()))
    assert torch.equal(mixed["seen"].values(), same["seen"].values())
    assert torch.equal(mixed.weights(), same.weights())
    assert torch.equal(features.values(), same.values())


@pytest.mark.filterwarnings("ignore:.*cannot reset their rows")
@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_slots_are_those_of_managed_collision_hash_across_reloads(eviction):
    ours = zch.ManagedCollisionHash(1000, eviction)
    pool, module = random_ids(ours.num_slots * 2), None
    for seed in range(8):
        before, module = module, ZchManagedCollisionModule(ours.num_slots, CPU, eviction=eviction)
        if before:
            module.load_state_dict(before.state_dict())
        ids = pool[random_ids(ours.num_slots // 4, seed) % len(pool)]
        assert torch.equal(slots_of(module, ids), ours(ids))
        evicted = module.evict()
        assert ([] if evicted is None else evicted.tolist()) == ours.evicted().tolist()
    assert evicted is not None


def test_a_module_on_the_meta_device_starts_empty_wherever_it_goes():
    module = ZchManagedCollisionModule(SIZE, "meta")
    with pytest.raises(zch.InvalidInput, match="to_empty"):
        slots_of(module, POOL)
    module.to_empty(device=CPU)
    assert module.open_slots().item() == SIZE - 768
    assert slots_of(module, POOL).unique().numel() == len(POOL)
    assert module.open_slots().item() == SIZE - 768 - len(POOL)


def assigned(model):
    other = build(True, "meta")
    other.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return other


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), assigned]
)
def test_a_copy_keeps_the_slots_and_goes_its_own_way(duplicate):
    model, new = build(True), random_ids(100, seed=1)
    slots = call(model, singles(POOL))[1]
    twin = duplicate(model)
    assert (call(twin, singles(new))[1]["seen"] % 8 != 7).all()
    torch.testing.assert_close(read(twin, POOL)[1], slots)
    assert (read(model, new)[1]["seen"] % 8 == 7).all()


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("built_in_it", [True, False])
def test_inference_mode(built_in_it, where):
    trained = ZchManagedCollisionModule(SIZE, CPU)
    slots = slots_of(trained, POOL)
    with torch.inference_mode(built_in_it):
        module = ZchManagedCollisionModule(SIZE, where)
        if module.device != CPU:
            module.to_empty(device=CPU)
    with torch.inference_mode():
        slots_of(module, random_ids(100, seed=1))
        for name, buffer in module.state_dict().items():  # As the distributed loader writes.
            buffer.copy_(trained.state_dict()[name])
        assert torch.equal(slots_of(module.eval(), POOL), slots)
    new = random_ids(100, seed=2)
    assert torch.equal(slots_of(module.train(), new), slots_of(trained, new))


def overwrite(module, state):
    """As a collective does, this counts as no write."""
    for name, buffer in module.named_buffers():
        buffer.data.copy_(state[name])


@pytest.mark.parametrize("training", [True, False])
def test_state_that_is_written_behind_its_back(training):
    trained, module = (ZchManagedCollisionModule(SIZE, CPU) for _ in range(2))
    slots_of(trained, POOL)
    slots_of(module, random_ids(100, seed=1))
    overwrite(module, trained.state_dict())
    ids = torch.cat([random_ids(1000, seed=2), POOL])
    assert torch.equal(*(slots_of(each.train(training), ids) for each in (module, trained)))


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_rollback_of_one_id_behind_its_back(reloaded):
    module, ids = ZchManagedCollisionModule(SIZE, CPU), random_ids(5000)
    first, second = ids[torch.as_tensor(zch.bucket_of(ids)) == 0][:2].split(1)
    slots_of(module, first)
    earlier = copy.deepcopy(module.state_dict())
    assert slots_of(module, second).item() == 1
    slots_of(module, ids[:0])
    if reloaded:
        module.validate_state()
    overwrite(module, earlier)
    assert slots_of(module.eval(), second).item() == 7


def test_validate_state_finds_any_write():
    module, ids = ZchManagedCollisionModule(SIZE, CPU), random_ids(5000)
    first, second, third = ids[torch.as_tensor(zch.bucket_of(ids)) == 0][:3].split(1)
    for each in (first, second, first):
        slots_of(module, each)
    module._zch_ids.data[1] = third.item()
    module.validate_state()
    assert slots_of(module.eval(), torch.cat([second, third])).tolist() == [7, 1]
