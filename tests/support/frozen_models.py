"""A model with every kind of zch module, and inputs with known, unknown and extreme IDs."""

import torch

import zch

EDGES = torch.tensor([0, -1, 1, 2**63 - 1, -(2**63), 2**63 - 2, 2**32, -(2**32), 768])
TABLES = [
    zch.Table("user", 5),
    zch.Table("item", 5, init=zch.init.Normal(0.25, 2.0)),
    zch.Table("bias", 1, init=zch.init.Zeros()),
    zch.Table("shop", 16, init=zch.init.Uniform(-0.3, 0.9)),
    zch.Table("empty", 16),
]
FEATURES = {
    "user": "user",
    "sequence": zch.Feature("item", padding_idx=-1),
    "sum": zch.Feature("item", "sum"),
    "weighted": zch.Feature("user", "sum", padding_idx=0),
    "mean": zch.Feature("shop", "mean", padding_idx=-1),
    "other mean": zch.Feature("empty", "mean"),
    "max": zch.Feature("item", "max", padding_idx=1),
}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def random_ids(count, seed):
    return torch.randint(-(2**63), 2**63 - 1, (count,), generator=seeded(seed))


KNOWN = torch.cat([EDGES[::2], random_ids(3000, 0)])
POOL = torch.cat([EDGES.repeat(30), KNOWN[:300], random_ids(300, 1)])


def trained_store(**options):
    store = zch.Store(TABLES, seed=-3, **options)
    for table in TABLES[:-1]:
        store.assign(table.name, KNOWN, torch.randn(len(KNOWN), table.dim, generator=seeded(2)))
    return store


def inputs(samples, length, seed=0):
    """IDs, a padded sequence, and bags of IDs with their offsets and weights."""
    generator, count = seeded(seed), samples * length
    ids = POOL[torch.randint(len(POOL), (samples + 2 * count,), generator=generator)]
    starts = torch.randint(count + 1, (samples,), generator=generator).sort().values
    one, sequence, values = ids.split([samples, count, count])
    offsets = torch.cat([starts[:1] * 0, starts[1:]])
    weights = torch.randn(count, generator=generator)
    return one.clone(), sequence.view(samples, length).clone(), values.clone(), offsets, weights


SAMPLES, LENGTH, VALUES = map(torch.export.Dim, ("samples", "length", "values"))
DYNAMIC = {0: SAMPLES}, {0: SAMPLES, 1: LENGTH}, {0: VALUES}, {0: SAMPLES}, {0: VALUES}


class Model(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        self.store, self.features = store, zch.EmbeddingCollection(store, FEATURES)
        self.bias, self.bag = zch.Embedding(store, "bias"), zch.EmbeddingBag(store, "shop")
        self.hash, self.head = zch.ManagedCollisionHash(4000), torch.nn.Linear(5, 1)
        self.hash(KNOWN)
        self.eval()

    def forward(self, one, sequence, values, offsets, weights):
        """All outputs but the last are zch's own."""
        bags = dict.fromkeys(["sum", "mean", "max"], (values, offsets))
        bags |= {"weighted": (values, offsets, weights), "other mean": sequence}
        rows = self.features({"user": one, "sequence": sequence, **bags})
        own = [*rows.values(), self.bias(sequence), self.bag(values, offsets), self.hash(sequence)]
        return *own, self.head(rows["user"])


def assert_same(outputs, expected):
    """Zeros may differ in their sign, but only in pooled rows."""
    for at, (ours, theirs) in enumerate(zip(outputs[:-1], expected[:-1], strict=True)):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), at
    torch.testing.assert_close(outputs[-1], expected[-1])
