"""zch beside its peers, interleaved in one run: `zch bench`."""
