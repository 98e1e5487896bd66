"""All tables of a call are one batch: one autograd node, and no work in Python for each."""

import collections
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import zch

SGD = {"optimizer": zch.optim.SGD(1.0), "init": zch.init.Zeros()}


def jagged(names, **arguments):
    module = pytest.importorskip("torchrec.sparse.jagged_tensor")
    return module.KeyedJaggedTensor(keys=list(names), **arguments)


def collection_of(count, world_size=1):
    poolings = ["sum", "mean", "max", None]
    optimizers = [zch.optim.SGD(), zch.optim.Adam(), zch.optim.RowwiseAdagrad()]
    tables = [zch.Table(f"t{n}", 4 + n % 5, optimizer=optimizers[n % 3]) for n in range(count)]
    store = zch.Store(tables, world_size=world_size)
    features = {t.name: zch.Feature(t.name, poolings[n % 4]) for n, t in enumerate(tables)}
    inputs = jagged(features, values=torch.arange(6 * count), lengths=torch.full((2 * count,), 3))
    return zch.EmbeddingCollection(store, features), zch.StoreOptimizer(store), inputs


def calls_of(work):
    """How often each of zch's Python functions runs."""
    calls = collections.Counter()

    def note(frame, event, _):
        code = frame.f_code
        ours = frame.f_globals.get("__name__", "").startswith("zch.")
        if event == "call" and ours and not code.co_name.startswith("<"):
            calls[code.co_qualname] += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_step_of_many_tables_calls_what_one_of_few_does(world_size):
    def counted(count):
        module, optimizer, inputs = collection_of(count, world_size)

        def step():
            sum(out.sum() for out in module(inputs).values()).backward()
            optimizer.step()

        step(), step()
        return calls_of(step)

    few, many = counted(8), counted(200)
    assert few["HostEngine._commit"] == world_size
    assert many == few


def test_a_lookup_and_update_of_many_tables_call_what_those_of_few_do():
    def counted(count):
        store = zch.Store([zch.Table(f"t{n}", 4 + n % 3) for n in range(count)], world_size=2)
        ids = dict.fromkeys(store.tables, torch.arange(20))

        def step():
            store.update({name: (ids[name], rows) for name, rows in store.lookup(ids).items()})

        step(), step()
        return calls_of(step)

    few = counted(3)
    assert few["HostBatch.__init__"] == 1  # The update takes the lookup's.
    assert counted(200) == few


def test_the_optimizer_does_no_tensor_work_per_table():
    def counted(count):
        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                operations.append(operation)
                return operation(*args, **kwargs or {})

        module, optimizer, inputs = collection_of(count)
        sum(out.sum() for out in module(inputs).values()).backward()
        operations = []
        with Counting():
            optimizer.step()
        return operations

    assert counted(200) == counted(8) != []


def test_a_collection_is_one_node_and_leaves_its_input_whole():
    module, _, inputs = collection_of(12)
    inputs.to_dict = inputs.split = None
    assert len({out.grad_fn for out in module(inputs).values()}) == 1


def test_keys_may_come_in_any_order_with_others_between_and_strides_of_their_own():
    store = zch.Store([zch.Table("a", 3), zch.Table("b", 2)])
    features = {"x": zch.Feature("a", "mean"), "y": "b", "z": zch.Feature("a", "sum", 5)}
    module = zch.EmbeddingCollection(store, features)
    inputs = jagged(
        ["z", "other", "y", "x"],
        values=torch.arange(11) % 7 + 3,
        lengths=torch.tensor([3, 0, 1, 2, 1, 1, 3]),
        stride_per_key_per_rank=[[3], [1], [2], [1]],
    )
    outputs, expected = module(inputs), module(inputs.to_dict())
    assert [tuple(out.shape) for out in outputs.values()] == [(1, 3), (2, 2), (3, 3)]
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([1, 1], "add up to 2, but it has 3"), ([2, -1, 2], "a length of -1"), ([2, 2], "up to 4")],
)
def test_lengths_that_do_not_fit_the_values_are_refused(lengths, message):
    module = zch.EmbeddingCollection(zch.Store([zch.Table("t", 2)]), {"t": zch.Feature("t", "sum")})
    with pytest.raises(zch.InvalidInput, match=message):
        module(jagged(["t"], values=torch.arange(3), lengths=torch.tensor(lengths)))


def test_values_in_a_column_give_rows_in_a_column():
    module = zch.EmbeddingCollection(zch.Store([zch.Table("t", 2)]), {"t": "t"})
    inputs = jagged(["t"], values=torch.arange(3)[:, None], lengths=torch.tensor([1, 2]))
    assert module(inputs)["t"].shape == (3, 1, 2)


def test_features_that_share_a_table_share_its_limit(monkeypatch):
    monkeypatch.setattr("zch.nn.lookup.MAX_IDS_PER_CALL", 3)
    store = zch.Store([zch.Table("t", 2), zch.Table("u", 2)])
    module = zch.EmbeddingCollection(store, {"a": "t", "b": "t", "c": "u"})
    assert len(module({"a": [1, 2], "b": [3], "c": [4, 5, 6]})) == 3
    with pytest.raises(zch.InvalidInput, match="4 IDs for table 't'"):
        module({"a": [1, 2], "b": [3, 4], "c": []})


def test_a_table_whose_outputs_go_unused_takes_no_step():
    store = zch.Store([zch.Table("used", 2, **SGD), zch.Table("unused", 2, **SGD)])
    module = zch.EmbeddingCollection(store, {"a": "used", "b": "used", "c": "unused"})
    module({"a": [1], "b": [2], "c": [3]})["a"].sum().backward()
    zch.StoreOptimizer(store).step()
    assert store.export("used")[1].tolist() == [[-1, -1], [0, 0]]
    assert store.stats()["unused"].rows == 0


def test_a_lookup_follows_a_restore_that_changed_a_dim(start_workers, tmp_path):
    addresses = start_workers(2).addresses
    with zch.connect(addresses, [zch.Table("t", 2), zch.Table("gone", 3)]) as reader:
        other = zch.Store([zch.Table("t", 5)])
        other.save(tmp_path)
        with zch.connect(addresses) as writer:
            writer.restore(tmp_path)
        assert torch.equal(reader.lookup({"t": [1, 2]})["t"], other.lookup({"t": [1, 2]})["t"])
        with pytest.raises(zch.InvalidInput, match="no table 'gone'"):
            reader.lookup({"gone": [1]})
