"""A worker's log of events and its snapshots. docs/recovery.md gives the format."""
