"""Lightning's `Trainer` trains, clips, saves and resumes the rows with the dense weights."""

import os
from pathlib import Path

import pytest
import torch

import zch

lightning = pytest.importorskip("lightning")

from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins import MixedPrecision  # noqa: E402
from lightning.pytorch.plugins.environments import LightningEnvironment  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TABLES = [zch.Table("item", 4, optimizer=zch.optim.Adam(lr=0.05), capacity=500)]
IDS = torch.arange(96).view(32, 3) * 7 % 41 - 20
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def configure_model(self):
        if not hasattr(self, "store"):
            torch.manual_seed(0)
            self.store = zch.Store(TABLES, group=torch.distributed.group.WORLD)
            self.bag, self.head = zch.EmbeddingBag(self.store, "item"), torch.nn.Linear(4, 1)

    def training_step(self, ids):
        return (self.head(self.bag(ids)).float() - ids[:, :1] % 3).square().mean()

    def validation_step(self, ids):
        self.log("loss", self.training_step(ids), sync_dist=True)

    def configure_optimizers(self):
        optimizer = zch.Optimizer(torch.optim.Adam(self.parameters(), lr=0.05), self.store)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def result(self):
        return self.store.digest(), self.head.weight.tolist()


def trainer_for(folder, epochs, saver=None, callback=True, **options):
    saver = ModelCheckpoint(folder, "{epoch}", **({"save_last": True} | (saver or {})))
    callbacks = [saver, *[zch.lightning.Checkpoint()] * callback]
    options = {"gradient_clip_val": 0.2, "accumulate_grad_batches": 2, **QUIET, **options}
    return lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=callbacks, **options)


def fit(folder, epochs, resume=None, **options):
    loader = torch.utils.data.DataLoader(IDS, batch_size=4)
    trainer_for(folder, epochs, **options).fit(model := Model(), loader, loader, ckpt_path=resume)
    return model


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def by_hand(epochs):
    (model := Model()).configure_model()
    optimizer, schedule = model.configure_optimizers().values()
    for step in [*IDS.split(8)] * epochs:
        optimizer.zero_grad()
        for ids in step.split(4):
            (model.training_step(ids) / 2).backward()
        assert optimizer.clip_grad_norm_(0.2) > 0
        optimizer.step()
        schedule["scheduler"].step()
    return model


def test_a_resumed_run_has_the_bits_of_a_loop_by_hand(tmp_path):
    stopped = fit(tmp_path, 2)
    assert names_in(tmp_path) == [
        "epoch=1.ckpt",
        "epoch=1.ckpt.rows",
        "last.ckpt",
        "last.ckpt.rows",
    ]
    assert names_in(tmp_path / "last.ckpt.rows") == ["000002"]
    assert zch.Store.load(tmp_path / "epoch=1.ckpt.rows").digest() == stopped.store.digest()
    assert fit(tmp_path, 4, tmp_path / "last.ckpt").result() == by_hand(4).result()


def test_links_the_best_and_weights_alone(tmp_path):
    saver = {"save_last": "link", "save_top_k": 2, "monitor": "loss", "save_weights_only": True}
    fit(tmp_path, 4, saver=saver)
    files = [name for name in names_in(tmp_path) if name.startswith("epoch") and "rows" not in name]
    assert len(files) == 2 and names_in(tmp_path) == sorted(
        [*files, *(f"{name}.rows" for name in files), "last.ckpt"]
    )
    loader, model = torch.utils.data.DataLoader(IDS, batch_size=4), Model()
    trainer_for(tmp_path, 1).validate(model, loader, tmp_path / "last.ckpt", verbose=False)
    assert model.result() == by_hand(int(files[1][6]) + 1).result()


def test_a_failed_overwrite_leaves_the_old_pair(tmp_path, monkeypatch):
    saver = {"save_top_k": 0, "enable_version_counter": False}
    fit(tmp_path, 1, saver=saver)
    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="cut"):
            patch.setattr(lightning.pytorch.plugins.TorchCheckpointIO, "save_checkpoint", cut)
            fit(tmp_path, 2, tmp_path / "last.ckpt", saver=saver)
    assert len(names_in(tmp_path / "last.ckpt.rows")) == 3
    assert fit(tmp_path, 2, tmp_path / "last.ckpt", saver=saver).result() == by_hand(2).result()
    assert len(names_in(tmp_path / "last.ckpt.rows")) == 1


def cut(*_, **__):
    raise OSError("cut short")


def test_a_renamed_pair_and_missing_rows(tmp_path):
    fit(tmp_path, 1, saver={"save_top_k": 0})
    (tmp_path / "last.ckpt").rename(tmp_path / "kept.ckpt")
    (tmp_path / "last.ckpt.rows").rename(tmp_path / "kept.ckpt.rows")
    fit(tmp_path, 1, saver={"save_top_k": 0}, gradient_clip_val=0.01)  # Another run takes its name.
    assert fit(tmp_path / "next", 2, tmp_path / "kept.ckpt").result() == by_hand(2).result()
    (tmp_path / "kept.ckpt.rows").rename(tmp_path / "away")
    with pytest.raises(zch.CheckpointError, match=r"rows of .*kept.ckpt are missing"):
        fit(tmp_path / "next", 2, tmp_path / "kept.ckpt")


def test_clipping_under_a_scaler(tmp_path):
    def scaled(scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        return fit(tmp_path / str(scale), 1, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])

    rows = [model.store.export("item")[1] for model in (scaled(1.0), scaled(64.0))]
    torch.testing.assert_close(*rows, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"callback": False}, "add the callback"), ({"gradient_clip_algorithm": "value"}, "by value")],
)
def test_clipping_that_would_miss_the_rows_is_refused(options, message, tmp_path):
    with pytest.raises(zch.InvalidInput, match=message):
        fit(tmp_path, 1, **options)


def test_rows_that_no_one_would_train(tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "configure_optimizers", lambda m: torch.optim.SGD(m.parameters()))
    with pytest.raises(zch.InvalidInput, match="no optimizer would train the rows"):
        fit(tmp_path, 1)


def on_two_ranks(folder):
    rank = torch.distributed.get_rank()
    os.environ |= {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}

    def run(name, epochs, resume=None):
        options = {"devices": 2, "strategy": "ddp", "plugins": [LightningEnvironment()]}
        with (model := fit(folder / name, epochs, resume, **options)).store:
            return model.store.world_size, *model.result()

    run("broken", 1)
    return run("unbroken", 3), run("broken", 3, folder / "broken" / "last.ckpt")


def test_two_ranks_resume_to_the_digest_of_an_unbroken_run(on_ranks, tmp_path):
    (unbroken, resumed), other = on_ranks(2, on_two_ranks, tmp_path)
    assert unbroken[0] == 2 and unbroken == resumed and other == (unbroken, resumed)
    assert len(names_in(tmp_path / "unbroken")) == 4
