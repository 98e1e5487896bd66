"""Reads, steps, saves and resizes, over any transport. It imports no torch."""
