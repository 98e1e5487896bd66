"""Reads interaction logs as people save them. docs/logs.md says what is accepted."""
