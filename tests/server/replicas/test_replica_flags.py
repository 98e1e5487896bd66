"""Flags that do not go together are refused before anything is loaded or made."""

import dataclasses

import pytest
from zch_server.worker import Settings

import zch


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"follow": "a", "checkpoint": "b"}, "leave out --checkpoint$"),
        ({"follow": "a", "checkpoint_root": "b"}, "leave out --checkpoint-root"),
        ({"follow": "a", "journal": "b"}, "leave out --journal"),
        ({"follow": "a", "backend": "torch"}, "leave out --backend"),
        ({"follow": "a", "device": "cuda:0"}, "leave out --device cuda:0"),
        ({"journal": ""}, "--journal is empty"),
        ({"serve_dtype": "int8"}, "add --follow"),
        ({"journal_fsync": True}, "--journal-fsync needs --journal"),
        ({"journal_compact_at": 5}, "--journal-compact-at needs --journal"),
    ],
)
def test_a_clash_names_the_flag(given, words):
    unset = {field.name: None for field in dataclasses.fields(Settings)} | {"device": "cpu"}
    with pytest.raises(zch.InvalidInput, match=words):
        Settings(**unset | given)


def test_a_replica_of_no_checkpoint_does_not_start(tmp_path, start_workers):
    with pytest.raises(zch.Unavailable, match=f"did not start.*{tmp_path}"):
        start_workers(1, flags=[f"--follow={tmp_path}", "--serve-dtype=int8"])
