"""Sizes a deployment before it runs. docs/planning.md has the formulas."""
