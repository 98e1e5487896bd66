"""How a call reaches all shards."""
