"""The `zch` and `zch-reshard` commands."""
