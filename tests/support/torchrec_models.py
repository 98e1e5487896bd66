"""Real TorchRec models, sharded if there is a process group, and a plain one to compare with."""

import pytest
import torch
import torch.distributed as dist

import zch

torchrec = pytest.importorskip("torchrec")

from torchrec.distributed import DistributedModelParallel  # noqa: E402
from torchrec.distributed.mc_embedding import (  # noqa: E402
    ManagedCollisionEmbeddingCollectionSharder as SequenceSharder,
)
from torchrec.distributed.mc_embeddingbag import (  # noqa: E402
    ManagedCollisionEmbeddingBagCollectionSharder as BagSharder,
)
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise  # noqa: E402
from torchrec.distributed.types import ShardingPlan  # noqa: E402
from torchrec.modules import mc_embedding_modules, mc_modules  # noqa: E402
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward  # noqa: E402
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad  # noqa: E402

CPU, DIM, SIZE, START = torch.device("cpu"), 4, 768 * 8, 0.25
TINY = 2 * 768  # One slot to own in each bucket.
FEATURES = {"item": ["seen", "bought"], "user": ["viewer"]}
TABLE_OF = {"viewer": "user", "bought": "item", "seen": "item"}  # Not in the tables' order.
SETTINGS = {"lr": 0.1, "eps": 1e-8}
EDGES = torch.tensor([0, -1, 1, 2**63 - 1, -(2**63), 2**63 - 2, 2**32, 768])


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def random_ids(count, seed=0):
    return torch.randint(-(2**63), 2**63 - 1, (count,), generator=seeded(seed))


POOL = torch.cat([EDGES, random_ids(200)])


def fill(rows):
    return rows.data.fill_(START)


def build(bags, device=CPU, size=SIZE, module=None, weighted=False, init=fill, **options):
    device, module = torch.device(device), module or zch.torchrec.ZchManagedCollisionModule
    config = torchrec.EmbeddingBagConfig if bags else torchrec.EmbeddingConfig
    configs = [config(size, DIM, t, feature_names=f, init_fn=init) for t, f in FEATURES.items()]
    modules = {table: module(size, device) for table in FEATURES}
    collisions = mc_modules.ManagedCollisionCollection(modules, configs, **options)
    if bags:
        tables = torchrec.EmbeddingBagCollection(configs, is_weighted=weighted, device=device)
        return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(tables, collisions, True)
    tables = torchrec.EmbeddingCollection(configs, device=device)
    return mc_embedding_modules.ManagedCollisionEmbeddingCollection(tables, collisions, True)


def shard(model, kernel="fused", sharder=None):
    bags = isinstance(model, mc_embedding_modules.ManagedCollisionEmbeddingBagCollection)
    sharder, world_size = sharder or (BagSharder if bags else SequenceSharder)(), ranks()[1]
    plan = construct_module_sharding_plan(
        model, dict.fromkeys(FEATURES, row_wise()), sharder, world_size, world_size, "cpu"
    )
    for table in plan.values():
        table.compute_kernel = kernel
    return DistributedModelParallel(
        model, device=CPU, plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def trainable(bags, optimizer=RowWiseAdagrad, **options):
    """Its optimizer runs in the backward pass: fused if sharded."""
    model = build(bags, "meta" if dist.is_initialized() else CPU, **options)
    # The sharder changes the settings that it is given.
    apply_optimizer_in_backward(optimizer, model._embedding_module.parameters(), dict(SETTINGS))
    return shard(model) if dist.is_initialized() else model


def ranks():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def singles(ids):
    """A bag of one for each ID, in every feature."""
    lengths = torch.ones(len(TABLE_OF) * len(ids), dtype=torch.int32, device=ids.device)
    return torchrec.KeyedJaggedTensor(list(TABLE_OF), ids.repeat(len(TABLE_OF)), lengths=lengths)


def batch(seed, rank, pool=POOL, weighted=False, longest=3):
    generator = seeded(100 * seed + rank)
    lengths = torch.randint(longest + 1, (len(TABLE_OF) * 24,), generator=generator)
    ids = pool[torch.randint(len(pool), (int(lengths.sum()),), generator=generator)]
    weights = torch.rand(len(ids), generator=generator) if weighted else None
    return torchrec.KeyedJaggedTensor(list(TABLE_OF), ids, weights, lengths.int())


def call(model, features):
    """The vectors and the slots, by feature."""
    vectors, slots = (r.wait() if hasattr(r, "wait") else r for r in model(features))
    vectors = {f: vectors[f] for f in TABLE_OF}
    vectors = {f: v if isinstance(v, torch.Tensor) else v.values() for f, v in vectors.items()}
    return vectors, {f: slots[f].values() for f in TABLE_OF}


def read(model, ids):
    with torch.no_grad():
        found = call(model.eval(), singles(ids))
    model.train()
    return found


def loss_of(vectors):
    targets = (torch.arange(v.numel(), device=v.device).sin() for v in vectors.values())
    return sum(
        (v.flatten() - t).square().sum() for v, t in zip(vectors.values(), targets, strict=True)
    )


class Plain:
    """A row for each ID of the pool. It takes the batches of all ranks."""

    def __init__(self, bags, optimizer=RowWiseAdagrad, pool=POOL):
        self.bags, self.row_of = bags, {id: row for row, id in enumerate(pool.tolist())}
        self.weights = {t: torch.full((len(pool), DIM), START).requires_grad_() for t in FEATURES}
        self.optimizer = optimizer(self.weights.values(), **SETTINGS)

    def vectors(self, feature, table):
        rows = torch.tensor([self.row_of[id] for id in feature.values().tolist()]).long()
        vectors = self.weights[table][rows]
        if feature.weights_or_none() is not None:
            vectors = vectors * feature.weights()[:, None]
        if not self.bags:
            return vectors
        return torch.stack([bag.sum(0) for bag in vectors.split(feature.lengths().tolist())])

    def step(self, batches):
        outputs = [{f: self.vectors(b[f], t) for f, t in TABLE_OF.items()} for b in batches]
        self.optimizer.zero_grad()
        (sum(map(loss_of, outputs)) / len(batches)).backward()
        self.optimizer.step()
        return outputs


def step_both(model, plain, batch_of, optimizer=None, prepare=lambda features: features):
    rank, world_size = ranks()
    batches = [batch_of(each) for each in range(world_size)]
    vectors, _ = call(model, prepare(batches[rank]))
    torch.testing.assert_close(vectors, plain.step(batches)[rank], atol=1e-4, rtol=1e-4)
    loss_of(vectors).backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def rivals():
    """Three IDs for each bucket."""
    ids = random_ids(20_000)
    buckets = torch.as_tensor(zch.bucket_of(ids))
    return torch.stack([ids[buckets == bucket][:3] for bucket in range(768)]).T
