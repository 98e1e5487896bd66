"""Trains a click model on synthetic data, with several trainers that share the workers.

    zch serve --world-size 2 --port 50051 &
    torchrun --nproc-per-node 2 examples/ddp.py \
        --workers localhost:50051,localhost:50052 --checkpoint ckpt

Stop it at any time and run it again, on any number of workers: it goes on from the last
checkpoint, and ends with the same digest. Every trainer must be able to read the checkpoint.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import zch

TABLES = [
    zch.Table("user", dim=16, optimizer=zch.optim.RowwiseAdagrad(lr=0.1)),
    zch.Table("item", dim=16, optimizer=zch.optim.Adam(lr=0.02), capacity=10_000),
]
FEATURES = {"viewer": "user", "candidate": "item", "history": zch.Feature("item", pooling="mean")}


class ClickModel(torch.nn.Module):
    def __init__(self, store: zch.Store) -> None:
        super().__init__()
        self.features = zch.EmbeddingCollection(store, FEATURES)
        self.head = torch.nn.Linear(16 * len(FEATURES), 1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.head(torch.cat(list(self.features(batch).values()), dim=1)).squeeze(1)


def batch_of(step: int) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """A function of the step and the rank, so that a resumed run sees the same data."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    ids = torch.randint(500, (128, 7), generator=generator)
    clicks = (ids[:, 0] % 2 == 0) & (ids[:, 1] % 3 > 0)
    return {"viewer": ids[:, 0], "candidate": ids[:, 1], "history": ids[:, 2:]}, clicks.float()


def train(store: zch.Store, checkpoint: Path, steps: int, save_every: int) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(ClickModel(store))
    dense = torch.optim.Adam(model.parameters(), lr=0.02)
    sparse = zch.StoreOptimizer(store)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.99) for o in (dense, sparse)]
    parts: list[Any] = [model, dense, sparse, *schedulers]

    def save() -> None:  # Every trainer calls it; rank 0 writes.
        store.save(checkpoint, extra=[part.state_dict() for part in parts])

    if (checkpoint / "manifest.json").exists():
        store.restore(checkpoint)
        for part, state in zip(parts, zch.load_extra(checkpoint), strict=True):
            part.load_state_dict(state)
    else:
        save()  # Workers outlive a run that stops early, so the next needs a state to go back to.

    for step in range(store.step + 1, steps + 1):
        batch, clicks = batch_of(step)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(batch), clicks)
        model.zero_grad()
        loss.backward()
        sparse.clip_grad_norm_(model.parameters(), max_norm=0.1)
        for stepper in (dense, sparse, *schedulers):
            stepper.step()
        if step % save_every == 0:
            save()
            if dist.get_rank() == 0:
                print(f"step {step} loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a click model under torchrun.")
    parser.add_argument("--workers", required=True, help="addresses, with commas")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    with zch.connect(args.workers, TABLES) as store:  # It takes its rank from torch.distributed.
        train(store, args.checkpoint, args.steps, args.save_every)
        if dist.get_rank() == 0:
            print(f"step {store.step} digest {store.digest()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
