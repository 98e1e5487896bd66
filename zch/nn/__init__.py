"""Torch modules and the optimizer."""
