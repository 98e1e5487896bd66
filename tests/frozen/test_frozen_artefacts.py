"""Compiled and exported, a frozen model keeps its bits, in a process that cannot import zch."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from frozen_models import DYNAMIC, POOL, Model, assert_same, inputs, random_ids, trained_store

import zch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RUN = """
import sys
for name in sys.argv[2:]:
    sys.modules[name] = None
import numpy as np
{load}
for case in np.load("cases.npy"):
    given = list(np.load(f"{{case}}-in.npz").values())
    np.savez(f"{{case}}-out.npz", *run(given))
"""
ONNX = """
import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
def run(given):
    return session.run(None, {i.name: array for i, array in zip(session.get_inputs(), given)})
"""
AOTI = """
import torch
model = torch._inductor.aoti_load_package(sys.argv[1])
def run(given):
    outputs = model(*map(torch.from_numpy, given))
    return outputs if isinstance(outputs, tuple | list) else [outputs]
"""
CASES = [inputs(31, 9), inputs(1, 1), inputs(2, 0), (random_ids(5000, 7), *inputs(5000, 2)[1:])]


def outputs_elsewhere(load, artefact, cases):
    folder = artefact.parent
    np.save(folder / "cases.npy", np.arange(len(cases)))
    for number, given in enumerate(cases):
        np.savez(folder / f"{number}-in.npz", *given)
    absent = ["zch", "torchrec", "fbgemm_gpu", *["torch"] * (load is ONNX)]
    code = RUN.format(load=load)
    subprocess.run([sys.executable, "-c", code, artefact, *absent], cwd=folder, check=True)
    files = (np.load(folder / f"{number}-out.npz") for number in range(len(cases)))
    return [list(map(torch.from_numpy, file.values())) for file in files]


def to_onnx(frozen, example, dynamic, folder):
    pytest.importorskip("onnxscript")
    torch.onnx.export(frozen, example, folder / "model.onnx", dynamic_shapes=dynamic, verbose=False)
    return ONNX, folder / "model.onnx"


def to_package(frozen, example, dynamic, folder):
    program = torch.export.export(frozen, example, dynamic_shapes=dynamic)
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    return AOTI, folder / "model.pt2"


@pytest.mark.parametrize("export", [to_onnx, to_package])
def test_every_module(export, tmp_path):
    model = Model(trained_store())
    artefact = export(zch.freeze(model), inputs(6, 4), DYNAMIC, tmp_path)
    for outputs, given in zip(outputs_elsewhere(*artefact, CASES), CASES, strict=True):
        assert_same(outputs, model(*given))


class InAllDtypes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        live = zch.Embedding(trained_store(), "shop")
        kinds = ("float16", "bfloat16", "int8")
        self.all = torch.nn.ModuleList(zch.freeze(live, dtype=d, missing="zeros") for d in kinds)

    def forward(self, ids):
        return [module(ids) for module in self.all]


def test_smaller_rows_in_onnx(tmp_path):
    model = InAllDtypes().eval()
    artefact = to_onnx(model, (POOL[:9],), ({0: "ids"},), tmp_path)
    (outputs,) = outputs_elsewhere(*artefact, [(POOL,)])
    assert all(map(torch.equal, outputs, model(POOL))) and len(outputs) == 3


class Served(torch.nn.Module):
    """TorchRec's DLRM behind plain tensors."""

    def __init__(self):
        import torchrec
        from torchrec.models.dlrm import DLRM

        super().__init__()
        configs = [torchrec.EmbeddingBagConfig(1, 5, name) for name in ("user", "item")]
        tables = zch.torchrec.EmbeddingBagCollection(configs, trained_store())
        self.dlrm, self.keyed = DLRM(tables, 3, [5], [4, 1]), torchrec.KeyedJaggedTensor

    def forward(self, dense, values, lengths):
        return self.dlrm(dense, self.keyed(["item", "user"], values, lengths=lengths))


def dlrm_inputs(samples):
    lengths = torch.arange(2 * samples) * 3 % 4
    return torch.randn(samples, 3), POOL[260:][: lengths.sum()].clone(), lengths


def test_torchrecs_dlrm_in_onnx(tmp_path):
    """The benchmark's test has it under AOTInductor."""
    pytest.importorskip("torchrec")
    model, samples = Served().eval(), torch.export.Dim("samples")
    dynamic = {0: samples}, {0: torch.export.Dim("values")}, {0: 2 * samples}
    artefact = to_onnx(zch.freeze(model), dlrm_inputs(4), dynamic, tmp_path)
    cases = [dlrm_inputs(1), dlrm_inputs(50)]
    for (logits,), given in zip(outputs_elsewhere(*artefact, cases), cases, strict=True):
        torch.testing.assert_close(logits, model(*given))


def test_compile_makes_one_graph():
    """The package's test has Inductor's code for the same operations."""
    model, options = Model(trained_store()), {"fullgraph": True, "dynamic": True}
    compiled = torch.compile(zch.freeze(model), backend="aot_eager", **options)
    for given in CASES[:1]:
        assert_same(compiled(*given), model(*given))
    bag = torch.compile(zch.freeze(model.bag), **options)
    assert torch.equal(bag(*CASES[0][2:4]), model.bag(*CASES[0][2:4]))


def test_compile_makes_one_graph_of_torchrecs_dlrm():
    pytest.importorskip("torchrec")
    model, given = Served().eval(), dlrm_inputs(9)
    compiled = torch.compile(zch.freeze(model), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*given), model(*given))
