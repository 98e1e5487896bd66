"""Deduplicate, fan out, merge: the only router."""
