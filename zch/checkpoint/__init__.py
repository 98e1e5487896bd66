"""The checkpoint format: write, read, reshard. Only `extra` imports torch."""
