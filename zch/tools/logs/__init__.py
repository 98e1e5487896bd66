"""Reads interaction logs as people save them. docs/from-a-log.md says what is accepted."""
