"""A whole fleet in one thread, on virtual time. docs/fault-tests.md has a map of these files."""
