"""A worker: a thin gRPC skin over one local shard."""
