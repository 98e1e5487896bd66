"""A whole fleet in one thread, on virtual time. docs/simulation.md has a map of these files."""
