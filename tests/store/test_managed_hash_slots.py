"""ManagedCollisionHash against a dictionary model, and its state."""

import collections
import copy
import pickle

import formula_reference as ref
import numpy as np
import pytest
import torch
from dictionary_model import Record, victim

import zch

pytestmark = pytest.mark.filterwarnings("ignore:ManagedCollisionHash is full")


class SlotModel:
    def __init__(self, capacity, eviction):
        self.quota, self.eviction = ref.quota(capacity), eviction
        self.records, self.slots, self.evicted = collections.defaultdict(dict), {}, set()
        self.step = self.rejected = 0

    def find(self, id_):
        return self.slots.get(id_, (ref.bucket(id_) + 1) * (self.quota + 1) - 1)

    def train(self, ids):
        self.step += 1
        counts = collections.Counter(ids)
        for id_ in sorted(counts, key=lambda id_: (id_ not in self.slots, id_)):
            records, first = self.records[ref.bucket(id_)], ref.bucket(id_) * (self.quota + 1)
            if id_ not in records:
                if len(records) == self.quota:
                    if (loser := victim(records, self.eviction, self.step)) is None:
                        self.rejected += 1
                        continue
                    del records[loser]
                    self.evicted.add(self.slots.pop(loser))
                free = set(range(first, first + self.quota)) - {self.slots[i] for i in records}
                self.slots[id_], records[id_] = min(free), Record(0, 0, 0)
            records[id_].count += counts[id_]
            records[id_].step = self.step


def through_state_dict(module):
    fresh = torch.nn.Sequential(zch.ManagedCollisionHash(module.capacity, module.eviction))
    fresh(torch.arange(9))  # Loading replaces what is there.
    fresh.load_state_dict(torch.nn.Sequential(module).state_dict())
    # The counters describe a process's run, and are no state.
    fresh[0].unknown, fresh[0].rejected = module.unknown, module.rejected
    return fresh[0]


@pytest.mark.parametrize("eviction", ["lru", "lfu", None])
@pytest.mark.parametrize(
    "clone",
    [through_state_dict, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))],
    ids=["state_dict", "deepcopy", "pickle"],
)
def test_slots_follow_the_model(eviction, clone):
    module, model = zch.ManagedCollisionHash(9000, eviction), SlotModel(9000, eviction)
    assert module.num_slots == 768 * (model.quota + 1)
    rng, unknown = np.random.default_rng(1), 0
    universe = rng.permutation([0, -1, *ref.ids_in_bucket(0, 120), *ref.ids_in_bucket(767, 120)])
    for step in range(150):
        ids = universe[
            (len(universe) * rng.random(400 if step % 40 == 39 else 30) ** 2).astype(int)
        ]
        if module.train(step % 4 != 1).training:
            model.train(ids.tolist())
        else:
            unknown += sum(id_ not in model.slots for id_ in ids.tolist())
        assert module(ids).tolist() == [model.find(id_) for id_ in ids.tolist()]
        assert (module.unknown, module.rejected) == (unknown, model.rejected)
        if step % 7 == 0:
            assert module.evicted().tolist() == sorted(model.evicted)
            model.evicted.clear()
        if step % 49 == 0:
            module = clone(module)
    assert unknown > 0
    assert model.rejected > 0


@pytest.mark.parametrize("stride", [1, 768, 1024, 2**22])
def test_strided_ids_get_slots_of_their_own(stride):
    module, ids = zch.ManagedCollisionHash(100_000), torch.arange(100_000) * stride
    slots = module(ids)
    assert len(slots.unique()) == len(ids)
    assert torch.equal(slots // (module.num_slots // 768), zch.bucket_of(ids))
    assert torch.equal(module.eval()(ids), slots)


def test_evictions_that_nobody_collects_are_all_reported_later():
    module, changed = zch.ManagedCollisionHash(1), set()
    for step in range(8):
        slots = module(torch.arange(20_000) + 20_000 * step)
        changed |= {slot for slot in slots.tolist() if step and slot % 2 == 0}
    assert module.evicted().tolist() == sorted(changed) == list(range(0, 1536, 2))
    assert module.evicted().tolist() == []


def test_a_full_module_warns_once():
    module, crowd = zch.ManagedCollisionHash(1, None), ref.ids_in_bucket(3, 4)
    with pytest.warns(RuntimeWarning, match="Raise its capacity") as caught:
        module(crowd), module(crowd)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("key", "damage", "cause"),
    [
        ("ids", lambda t: t[:-1], "ids has shape .* capacity"),
        ("counts", lambda t: t[:-1], "counts has shape .* capacity"),
        ("ids", lambda t: t.float(), "dtype"),
        ("ids", lambda t: t + 1, "does not give out"),
        ("ids", lambda t: t[:1].expand_as(t), "two slots"),
        ("counts", lambda t: -t, "count"),
        ("counts", lambda t: t << 32, "count"),
        ("last_steps", lambda t: -t, "step"),
        ("last_steps", lambda t: t * (2**63 - 1), "step"),
    ],
)
def test_corrupt_state_is_refused(key, damage, cause):
    module = zch.ManagedCollisionHash(100)
    module(ref.ids_in_bucket(0, 3))
    state = module.state_dict()
    with pytest.raises(zch.InvalidInput, match=cause):
        module.load_state_dict({**state, key: damage(state[key])})
    torch.testing.assert_close(module.state_dict(), state)
