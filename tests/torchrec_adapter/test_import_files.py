"""What the importer takes as a source, and what it refuses. None of it needs TorchRec."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torchrec_imports import MODULE, WEIGHT, command, imported, refusal, small_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ROWS = small_state()[WEIGHT.format("item")][[2, 0, 1]]


def assert_holds(store, rows=ROWS, table="item"):
    ids, weights = store.export(table)
    assert ids.tolist() == [-1, 0, 7]
    assert torch.equal(weights, rows)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda state, path: torch.save({"epoch": 3, "parts": [{"net": state}, None]}, path),
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state, path: dcp.save({"app": {"model": state}}, checkpoint_id=path),
    ],
)
@pytest.mark.parametrize("prefix", ["", "module.sparse."])
def test_ways_of_saving(save, prefix, tmp_path):
    save(small_state(prefix), tmp_path / "saved")
    store, report = imported(tmp_path / "saved", tmp_path)
    assert_holds(store)
    assert "3 IDs; left out 1 empty slots and 1 shared rows" in report


def test_safetensors(tmp_path):
    save_file(small_state(), tmp_path / "model.safetensors")
    assert_holds(imported(tmp_path / "model.safetensors", tmp_path)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.uint8])
def test_weights_are_exact_or_refused(dtype, tmp_path):
    state, key = small_state(), WEIGHT.format("item")
    state[key] = state[key].to(dtype)
    if dtype.itemsize == 2:
        assert_holds(imported(state, tmp_path)[0], ROWS.to(dtype).float())
    else:
        assert str(dtype) in refusal(state, tmp_path)


def test_tables_of_one_name_are_told_apart_by_their_modules(tmp_path):
    state = small_state("a.") | small_state("b.")
    state["b." + WEIGHT.format("item")] *= 2
    store, _ = imported(state, tmp_path)
    assert_holds(store, ROWS, "a.item")
    assert_holds(store, 2 * ROWS, "b.item")


def test_modulo_tables_are_refused(tmp_path):
    modulo = {"ebc.embedding_bags.country.weight": torch.ones(4, 2)}
    assert "store.assign('country', ids" in refusal(modulo, tmp_path)
    assert "store.assign" in refusal({"weight": torch.ones(4, 2)}, tmp_path)
    assert "--table" in refusal(small_state() | modulo, tmp_path)
    assert "no table 'itme'" in refusal(small_state(), tmp_path, "--table", "itme")
    assert_holds(imported(small_state() | modulo, tmp_path, "--table", "item")[0])


class Code:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_is_run(tmp_path):
    code = Code(tmp_path / "ran")
    assert "state_dict()" in refusal(small_state() | {"hook": code}, tmp_path)
    groups = {"state": {0: {"sum": torch.ones(5, 2)}}, "param_groups": [{"params": [0], "x": code}]}
    dcp.save({"model": small_state(), "optim": groups}, checkpoint_id=tmp_path / "dcp")
    assert "param_groups.0.x" in refusal(tmp_path / "dcp", tmp_path)
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(code))
    assert "mkdir" in refusal(tmp_path / "dcp", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.pt", "dcp/.metadata", "dcp/__0_0.distcp"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_missing_or_cut_file(name, kept, tmp_path):
    torch.save(small_state(), tmp_path / "model.pt")
    dcp.save(small_state(), checkpoint_id=tmp_path / "dcp")
    file, source = tmp_path / name, tmp_path / name.split("/")[0]
    file.unlink() if kept is None else os.truncate(file, int(file.stat().st_size * kept))
    assert file.name in refusal(source, tmp_path)


@pytest.mark.parametrize("name", ["model.pt", "dcp/__0_0.distcp"])
def test_a_changed_byte_in_the_weights(name, tmp_path):
    torch.save(small_state(), tmp_path / "model.pt")
    dcp.save(small_state(), checkpoint_id=tmp_path / "dcp")
    data = bytearray((tmp_path / name).read_bytes())
    data[data.index(ROWS[0].numpy().tobytes())] ^= 1
    (tmp_path / name).write_bytes(data)
    assert "Copy it again" in refusal(tmp_path / name.split("/")[0], tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (MODULE.format("item") + "_mch_remapped_ids_mapping", torch.arange(5, 10), "a row that"),
        (MODULE.format("item") + "_mch_remapped_ids_mapping", torch.arange(3), "one value for"),
        (MODULE.format("item") + "_mch_sorted_raw_ids", torch.arange(5, device="meta"), "meta"),
        (WEIGHT.format("item"), torch.ones(5, 2, device="meta"), "meta"),
        (WEIGHT.format("item"), None, "not exactly one weight"),
    ],
)
def test_tensors_that_make_no_table(key, value, cause, tmp_path):
    assert cause in refusal(small_state() | {key: value}, tmp_path)


def test_the_target(tmp_path):
    assert "use 4 or 6" in refusal(small_state(), tmp_path, "--world-size", "5")
    (tmp_path / "out").mkdir()
    assert_holds(imported(small_state(), tmp_path)[0])
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert "already holds a checkpoint" in command(small_state(), tmp_path).output
    assert {file: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before


WITHOUT_TORCHREC = """
import sys, zch, zch.cli.main
sys.modules["torchrec"] = sys.modules["fbgemm_gpu"] = None
zch.cli.main.main(["import-torchrec", "model.pt", "out"], standalone_mode=False)
zch.torchrec.ZchManagedCollisionModule
"""


def test_without_torchrec_only_the_module_is_missing(tmp_path):
    torch.save(small_state(), tmp_path / "model.pt")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCHREC], cwd=tmp_path, capture_output=True, text=True
    )
    assert "3 IDs" in done.stdout
    assert "Install zch[torchrec]" in done.stderr
