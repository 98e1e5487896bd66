"""A worker's log of events and its snapshots. docs/formats.md gives the format."""
