"""Shards inside the trainers: rank r of a `torch.distributed` group holds shard r."""
