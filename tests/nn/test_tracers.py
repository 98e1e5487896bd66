"""A tracer would bake in the example's rows. Each is refused by name, and the remedy works."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import zch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
IDS = torch.arange(6).view(3, 2)


def jit():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch no longer has TorchScript")
    return torch.jit


class Calling(torch.nn.Module):
    def __init__(self, call, *modules):
        super().__init__()
        self.call, self.parts = call, torch.nn.ModuleList(modules)

    def forward(self, ids):
        return self.call(ids, *self.parts)


def collection(store):
    module = zch.EmbeddingCollection(store, {"f": "t"})
    return Calling(lambda ids, rows: rows({"f": ids})["f"], module)


def prefetched(store):
    module = zch.EmbeddingCollection(store, {"f": "t"})
    return Calling(lambda ids, rows: rows(rows.prefetch({"f": ids}))["f"], module)


MODELS = {
    "Embedding": lambda store: zch.Embedding(store, "t"),
    "EmbeddingBag": lambda store: zch.EmbeddingBag(store, "t"),
    "EmbeddingCollection": collection,
    "prefetch": prefetched,
    "ManagedCollisionHash": lambda store: zch.ManagedCollisionHash(10).eval(),
    "lookup": lambda store: Calling(lambda ids: store.lookup({"t": ids.flatten()})["t"]),
    "contains": lambda store: Calling(lambda ids: store.contains("t", ids)),
    "bucket_of": lambda store: Calling(zch.bucket_of),
}
TRACERS = {
    "torch.jit.trace": lambda model, example: jit().trace(model, example),
    "torch.export": lambda model, example: torch.export.export(model, (example,)).module(),
    "make_fx": lambda model, example: make_fx(lambda x: model(x))(example),
    "torch.fx": lambda model, example: torch.fx.symbolic_trace(Calling(lambda x, m: m(x), model)),
    "torch.vmap": lambda model, example: torch.vmap(model)(example[None]),
}


@pytest.fixture
def store():
    return zch.Store([zch.Table("t", 4)])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_refused_by_name(tracer, model, store):
    model = MODELS[model](store)
    expected = model(IDS)
    with pytest.raises(zch.InvalidInput, match=f"{tracer}.* cannot follow zch.*Call zch outside"):
        TRACERS[tracer](model, IDS)
    assert torch.equal(model(IDS), expected)


@pytest.mark.parametrize("model", ["Embedding", "ManagedCollisionHash"])
def test_scripting_and_onnx_are_refused(model, store):
    model = MODELS[model](store)
    with pytest.raises(zch.InvalidInput, match=r"torch\.jit\.script cannot follow"):
        jit().script(torch.nn.Sequential(model))
    with pytest.raises(zch.InvalidInput, match=r"torch\.onnx\.export cannot follow"):
        torch.onnx.export(model, (IDS,), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("model", ["Embedding", "ManagedCollisionHash"])
def test_strict_export_is_refused(model, store):
    model = MODELS[model](store)
    with pytest.raises(Exception, match="Call zch outside"):  # The error is torch's own.
        torch.export.export(torch.nn.Sequential(model), (IDS,), strict=True)


def test_ids_that_have_left_torch_are_refused_too(store):
    for call in (zch.ids_of, lambda ids: store.lookup({"t": ids.numpy()})["t"]):
        with pytest.raises(zch.InvalidInput, match="cannot follow zch"):
            jit().trace(Calling(call), IDS)


def test_func_grad_is_refused(store):
    rows = zch.Embedding(store, "t")
    with pytest.raises(zch.InvalidInput, match=r"torch\.func"):
        torch.func.grad(lambda scale: (rows(IDS) * scale).sum())(torch.ones(()))


def test_torchrecs_collision_module_is_refused():
    jagged = pytest.importorskip("torchrec.sparse.jagged_tensor").JaggedTensor
    module = zch.torchrec.ZchManagedCollisionModule(1536, torch.device("cpu"))
    model = Calling(lambda x, m: m({"f": jagged(x, lengths=x)})["f"].values(), module)
    with pytest.raises(zch.InvalidInput, match=r"torch\.jit\.trace cannot follow"):
        torch.jit.trace(model, torch.ones(2, dtype=torch.int64))


@pytest.mark.parametrize("tracer", ["torch.jit.trace", "torch.export", "make_fx", "torch.fx"])
def test_the_dense_part_alone_can_be_traced(tracer, store):
    rows, head = zch.Embedding(store, "t"), torch.nn.Linear(4, 1)
    traced = TRACERS[tracer](head, rows(IDS).detach())
    torch.testing.assert_close(traced(rows(IDS + 100)), head(rows(IDS + 100)))
