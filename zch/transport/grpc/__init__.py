"""The wire: generated stubs, the codec, and a shard at the far end."""
