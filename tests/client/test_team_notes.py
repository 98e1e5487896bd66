"""Trainers of different releases share a team, so the notes between them keep their form."""

import json

from trainer_support import push, together

import zch
from zch.transport.grpc.transport import GrpcTransport

VERSION = ["int", "int", "int"]
CLAIM = ["claim", {"result": ["int", VERSION, "int", "bool"]}]
NOTES = [
    CLAIM,
    ["clip", ["float", "float"]],
    ["settle", "bool"],
    ["save", {"result": "NoneType"}],
    ["open", {"result": "int"}],
    CLAIM,
    ["restore", {"result": VERSION}],
]


def form_of(note):
    if isinstance(note, dict):
        return {key: form_of(value) for key, value in note.items()}
    return [form_of(item) for item in note] if isinstance(note, list) else type(note).__name__


def test_the_leaders_notes_are_those_of_the_first_release(team, tmp_path, monkeypatch):
    stores, notes, exchange = team(2), [], GrpcTransport.exchange

    def recording(self, header, trainer, topic, note):
        if trainer.rank == 0 and note != b"null":
            notes.append([topic, form_of(json.loads(note))])
        return exchange(self, header, trainer, topic, note)

    def run(rank, store):
        push(store, [rank])
        zch.StoreOptimizer(store).clip_grad_norm_([], 1.0)
        store.save(tmp_path / "saved")
        store.restore(tmp_path / "saved")

    monkeypatch.setattr(GrpcTransport, "exchange", recording)
    together(stores, run)
    assert notes == NOTES
