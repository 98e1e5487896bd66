"""Trains a click model with its tables sharded over the trainers, and outlives a lost one.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/elastic.py --checkpoint ckpt

When a rank dies, torchrun starts all again, and they go on from the last save. With as many ranks
as before, the run ends with the digest of an unbroken one. With any other number that divides 768,
it goes on from the same rows. Every rank must see the checkpoint's directory.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import zch

TABLES = [zch.Table("user", dim=16), zch.Table("item", dim=16, capacity=10_000)]
FEATURES = {"viewer": "user", "candidate": "item"}


class ClickModel(torch.nn.Module):
    def __init__(self, store: zch.Store) -> None:
        super().__init__()
        self.features = zch.EmbeddingCollection(store, FEATURES)
        self.head = torch.nn.Linear(16 * len(FEATURES), 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self.features(dict(zip(FEATURES, ids.T, strict=True)))
        return self.head(torch.cat(list(rows.values()), dim=1)).squeeze(1)


def batch_of(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of the step's samples, which are the same for any number of ranks."""
    ids = torch.randint(500, (768, 2), generator=torch.Generator().manual_seed(step))
    ids = ids[dist.get_rank() :: dist.get_world_size()]
    return ids, ((ids[:, 0] % 2 == 0) & (ids[:, 1] % 3 > 0)).float()


def train(store: zch.Store, checkpoint: Path, steps: int, save_every: int) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(ClickModel(store))
    dense, sparse = torch.optim.Adam(model.parameters(), lr=0.02), zch.StoreOptimizer(store)
    parts: list[Any] = [model, dense, sparse]
    if (checkpoint / "manifest.json").exists():
        store.restore(checkpoint)
        for part, state in zip(parts, zch.load_extra(checkpoint), strict=True):
            part.load_state_dict(state)
    say(f"{store.world_size} ranks begin after step {store.step}")

    for step in range(store.step + 1, steps + 1):
        ids, clicks = batch_of(step)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(ids), clicks)
        model.zero_grad()
        loss.backward()
        dense.step()
        sparse.step()
        if step % save_every == 0:
            store.save(checkpoint, extra=[part.state_dict() for part in parts], delta=True)
            say(f"step {step} loss {loss.item():.4f}")
    say(f"step {store.step} digest {store.digest()}")  # Every rank must ask for the digest.


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a click model under torchrun.")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args()

    # torchrun's store outlives a restart, and the addresses that the dead ranks left in it.
    kept, rank, size = next(dist.rendezvous("env://"))
    fresh = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), kept)
    dist.init_process_group("gloo", store=fresh, rank=rank, world_size=size)
    with zch.Store(TABLES, group=dist.group.WORLD) as store:
        train(store, args.checkpoint, args.steps, args.save_every)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
