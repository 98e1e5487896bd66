"""What would give wrong rows is refused, with the fix."""

import pytest
import torch
from torchrec_models import (
    CPU,
    POOL,
    SIZE,
    BagSharder,
    DistributedModelParallel,
    SequenceSharder,
    ShardingPlan,
    batch,
    build,
    call,
    construct_module_sharding_plan,
    mc_modules,
    row_wise,
    shard,
    singles,
    torchrec,
    trainable,
)

import zch
from zch.torchrec import ZchManagedCollisionModule


def refused(fix):
    return pytest.raises(zch.InvalidInput, match=fix)


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"zch_size": 10_000}, r"Use 10752, or zch.torchrec.zch_size_for\(10000\)"),
        ({"zch_size": 768}, "Use 1536"),
        ({"zch_size": 0}, "zch_size"),
        ({"zch_size": 1536.0}, "zch_size"),
        ({"eviction": "fifo"}, "lru"),
        ({"eviction_policy": mc_modules.LRU_EvictionPolicy()}, 'pass eviction="lru"'),
        ({"eviction_interval": 1}, "first sight"),
        ({"input_hash_size": 4000}, "every 64-bit ID is valid"),
        ({"total_num_buckets": 4}, "always 768 buckets"),
        ({"is_inference": True}, r"call eval\(\)"),
        ({"track_id_freq": True}, "leave it out"),
    ],
)
def test_options(arguments, fix):
    with refused(fix):
        ZchManagedCollisionModule(**{"zch_size": SIZE, "device": CPU, **arguments})


def test_options_by_position():
    with refused("only zch_size and device by position"):
        ZchManagedCollisionModule(SIZE, CPU, mc_modules.LRU_EvictionPolicy(), 1)


def test_float_ids():
    with refused("integers"):
        call(build(True), singles(torch.ones(3)))


def test_modules_in_another_order_than_their_tables():
    configs = build(True)._managed_collision_collection.embedding_configs()
    modules = {name: ZchManagedCollisionModule(SIZE, CPU) for name in ("user", "item")}
    with refused(r"list them as \['item', 'user'\]"):
        mc_modules.ManagedCollisionCollection(modules, configs)(singles(POOL))


def test_an_id_on_the_wrong_rank():
    half = ZchManagedCollisionModule(SIZE, CPU).rebuild_with_output_id_range(
        (SIZE // 2, SIZE), [0, SIZE // 2, SIZE]
    )
    with refused("owns buckets 384 to 767.*exactly once"):
        half.remap({"f": torchrec.JaggedTensor(POOL, lengths=torch.tensor([len(POOL)]))})
    assert half.open_slots().item() == (SIZE - 768) // 2


def test_uneven_shards():
    with refused(r"row_wise\(\)"):
        ZchManagedCollisionModule(SIZE, CPU).rebuild_with_output_id_range((0, 8), [0, 8, SIZE])


def test_state_that_no_module_wrote():
    model = build(True)
    call(model, singles(POOL))
    with refused("same zch_size"):
        model.load_state_dict({key: value.roll(8, 0) for key, value in model.state_dict().items()})


def mch(size, device):
    return mc_modules.MCHManagedCollisionModule(size, device, mc_modules.LRU_EvictionPolicy(), 1)


def hash_zch(size, device):
    from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

    return HashZchManagedCollisionModule(size, device, total_num_buckets=4)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("old", [mch, hash_zch])
def test_the_state_of_torchrecs_own_modules(old, strict):
    with refused("zch import-torchrec"):
        build(True).load_state_dict(build(True, module=old).state_dict(), strict=strict)


def old_shards():
    old, new = (shard(build(True, "meta", module=module)) for module in (mch, None))
    with refused("zch import-torchrec"):
        new.load_state_dict(old.state_dict(), strict=False)


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, torchrec.fx.symbolic_trace])
def test_tracing(trace):
    class Mixing(torch.nn.Module):
        def forward(self, features):
            return zch.torchrec.mix_ids(features)

    for model in (Mixing(), build(True), build(True, need_preprocess=False)):
        with refused("torch.fx.*before"):
            trace(model)


def sharded_settings():
    with refused("need_preprocess=False.*mix_ids"):
        call(trainable(True, weighted=True), batch(0, 0, weighted=True))
    with refused("use_index_dedup.*without it"):
        sharder = SequenceSharder(
            torchrec.distributed.embedding.EmbeddingCollectionSharder(use_index_dedup=True)
        )
        shard(build(False, "meta"), sharder=sharder)


def replicas():
    model, group = build(True, "meta"), torch.distributed.group.WORLD
    mesh = torch.distributed.DeviceMesh("cpu", [[0, 1]], mesh_dim_names=("replicate", "shard"))
    plan = construct_module_sharding_plan(
        model, {"item": row_wise(), "user": row_wise()}, BagSharder(), 2, 2, "cpu"
    )
    env = torchrec.distributed.types.ShardingEnv2D(
        sharding_pg=group, replica_pg=mesh.get_group("replicate"), global_pg=group, device_mesh=mesh
    )
    with refused("DMPCollection.*use DistributedModelParallel"):
        BagSharder().shard(model, plan, env, CPU)


def data_parallel():
    replicated = torch.nn.parallel.DistributedDataParallel(build(True))
    with refused("under DDP.*DistributedModelParallel"):
        call(replicated, singles(POOL))
    call(replicated.eval(), singles(POOL))

    # DistributedModelParallel uses DDP too, for the dense part.
    model = torch.nn.ModuleList([shard(build(True, "meta")).module, torch.nn.Linear(2, 2)])
    wrapped = DistributedModelParallel(model, device=CPU, plan=ShardingPlan({}))
    assert isinstance(wrapped._dmp_wrapped_module, torch.nn.parallel.DistributedDataParallel)
    assert call(model[0], singles(POOL))[1]["seen"].unique().numel() == len(POOL)


def five_ranks():
    with refused("divi.*768.*4.*6"):
        trainable(True)


@pytest.mark.parametrize(
    ("world_size", "check"),
    [(2, sharded_settings), (2, old_shards), (2, replicas), (2, data_parallel), (5, five_ranks)],
)
def test_sharded(world_size, check, on_ranks):
    on_ranks(world_size, check)


def test_an_old_torchrec_is_warned_of(monkeypatch):
    monkeypatch.setattr(torchrec, "__version__", "1.6.1+cpu")
    with pytest.warns(RuntimeWarning, match=r"1.8 or 1.9, not 1.6.1"):
        assert zch.torchrec.mix_ids
