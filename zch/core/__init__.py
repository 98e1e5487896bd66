"""IDs, routing, batches, records and the digest."""
