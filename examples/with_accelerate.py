"""Accelerate with accumulation, joint clipping, and rows that are saved with its state.

    python examples/with_accelerate.py runs
    torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py runs --epochs 4

A second run goes on from the state in that directory.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator

import zch


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("state", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    torch.manual_seed(0)
    group = torch.distributed.group.WORLD if accelerator.num_processes > 1 else None
    store = zch.Store([zch.Table("item", 8)], device=accelerator.device, group=group)
    model = torch.nn.Sequential(zch.EmbeddingBag(store, "item"), torch.nn.Linear(8, 1))
    joint = zch.Optimizer(torch.optim.Adam(model.parameters(), lr=0.01), store)
    schedule = torch.optim.lr_scheduler.ExponentialLR(joint, 0.99)
    loader = torch.utils.data.DataLoader(torch.randint(500, (256, 4)) * 10**15, batch_size=16)
    model, optimizer, loader, schedule = accelerator.prepare(model, joint, loader, schedule)

    # Both hooks run on every rank, and before Accelerate's own work.
    accelerator.register_save_state_pre_hook(lambda _, __, path: store.save(f"{path}/rows"))
    accelerator.register_load_state_pre_hook(lambda _, path: store.restore(f"{path}/rows"))

    finished = sorted(int(path.parent.name) for path in arguments.state.glob("*/finished"))
    if finished:
        accelerator.load_state(f"{arguments.state}/{finished[-1]}")
    for epoch in range(max(finished, default=0) + 1, arguments.epochs + 1):
        for ids in loader:
            with accelerator.accumulate(model):
                target = (ids[:, :1] // 10**15 % 2).float()
                accelerator.backward((model(ids) - target).square().mean())
                if accelerator.sync_gradients:
                    # accelerator.clip_grad_norm_ would not see the rows.
                    accelerator.unscale_gradients()
                    joint.clip_grad_norm_(max_norm=0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        accelerator.save_state(f"{arguments.state}/{epoch}")
        accelerator.wait_for_everyone()
        (arguments.state / str(epoch) / "finished").touch()

    accelerator.print(f"step {store.step}, digest {store.digest()}")
    store.close()
    accelerator.end_training()


if __name__ == "__main__":
    main()
