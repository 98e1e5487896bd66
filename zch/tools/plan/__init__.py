"""Sizes a deployment before it runs. docs/world-size.md has the formulas."""
