"""Trains a click model on synthetic data, with the tables in this process.

    python examples/single_process.py --checkpoint ckpt

Run it again with more --steps, and it goes on from the checkpoint.
"""

import argparse
from pathlib import Path

import torch

import zch

TABLES = [
    zch.Table("user", dim=16, optimizer=zch.optim.RowwiseAdagrad(lr=0.1)),
    zch.Table("item", dim=16, optimizer=zch.optim.Adam(lr=0.02), capacity=10_000),
]


class ClickModel(torch.nn.Module):
    def __init__(self, store: zch.Store) -> None:
        super().__init__()
        self.users = zch.Embedding(store, "user")
        self.items = zch.Embedding(store, "item")
        self.head = torch.nn.Linear(32, 1)

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([self.users(users), self.items(items)], dim=1)).squeeze(1)


def batch_of(step: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A function of the step, so that a resumed run sees the same data."""
    generator = torch.Generator().manual_seed(step)
    users, items = torch.randint(500, (2, 256), generator=generator)
    clicks = (users % 2 == 0) & (items % 3 > 0)
    return users * 10**15, -items, clicks.float()  # Any 64-bit value is an ID.


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a click model in one process.")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    torch.manual_seed(0)
    store = zch.Store(TABLES)
    model = ClickModel(store)
    dense = torch.optim.Adam(model.parameters(), lr=0.02)
    sparse = zch.StoreOptimizer(store)
    if (args.checkpoint / "manifest.json").exists():
        store.restore(args.checkpoint)
        extra = zch.load_extra(args.checkpoint)
        model.load_state_dict(extra["model"])
        dense.load_state_dict(extra["dense"])

    for step in range(store.step, args.steps):
        users, items, clicks = batch_of(step)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(users, items), clicks)
        model.zero_grad()
        loss.backward()
        dense.step()
        sparse.step()
        if step % 20 == 0:
            print(f"step {step} loss {loss.item():.4f}")

    store.save(args.checkpoint, extra={"model": model.state_dict(), "dense": dense.state_dict()})
    print(f"step {store.step} digest {store.digest()}")


if __name__ == "__main__":
    main()
