"""The wire: generated stubs, the codecs, and shards at the far end."""
