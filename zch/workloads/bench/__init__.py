"""zch beside its peers, interleaved in one run: `python -m zch.workloads.bench`."""
