"""One shard's index and rows, for all its tables."""
