"""Reads interaction logs as people save them. docs/train.md says what is accepted."""
