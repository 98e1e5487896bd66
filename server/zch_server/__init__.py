"""A worker: a gRPC service over one shard, with its journal; or over a replica."""
