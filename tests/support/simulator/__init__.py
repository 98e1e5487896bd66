"""A whole fleet in one thread, on virtual time. docs/contributing.md has a map of these files."""
