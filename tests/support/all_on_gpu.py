"""A pytest plugin that moves tests which were written for the CPU onto the native GPU engine.

Stores and workers that name no place get cuda:0. Sound IDs go there on their way in, so that the
kernels deduplicate, pool and sum them, and the outputs come back.
"""

import contextlib

import pytest
import torch

import zch
from zch import tensors
from zch.core.ids import as_ids
from zch.engine.placement import place
from zch.nn import collection, embedding, one_by_one
from zch.nn.nested import is_nested

LEFT_OUT = {
    "test_what_lookups_leave": "a store keeps no batch that is on a GPU",
    "test_one_batch": "it counts the host's calls; test_waits_and_launches counts a GPU's",
    "test_a_small_output_does_not_keep": "the host's resident memory says nothing of a GPU's",
    "test_the_probe_is_on_the_gpu": "it pretends to have other GPUs",
    **dict.fromkeys(
        ["test_strict_export", "test_compiled_models", "test_a_compiled_training_step"],
        "torch's compiler does not take the stand-in for a GPU",
    ),
}


def pytest_collection_modifyitems(items):
    for item in items:
        for name, reason in LEFT_OUT.items():
            if name in item.nodeid:
                item.add_marker(pytest.mark.skip(reason))


def _on_gpu(ids):
    with contextlib.suppress(zch.InvalidInput):  # The host then says what is wrong.
        if not (ids is None or is_nested(ids) or tensors.device_of(ids).type == "cuda"):
            return torch.tensor(as_ids(ids)).cuda()
    return ids


def _place(device, backend, spill):
    is_default = (device, backend, spill) == ("cpu", None, None)
    return place("cuda:0", "native") if is_default else place(device, backend, spill)


def _bags_for(tables, values, returns_rows, bags_for=tensors.bags_for):
    return bags_for(tables, list(map(_on_gpu, values)), returns_rows)


def _read_features(features, given):
    expected = one_by_one.read_features(features, given)  # It refuses bad offsets at once.
    moved = [
        one._replace(values=_on_gpu(one.values), offsets=_on_gpu(one.offsets)) for one in given
    ]
    return one_by_one.read_features(features, moved)._replace(devices=expected.devices)


def _read_keyed_jagged(features, keys, jagged, read=collection.read_keyed_jagged):
    expected = read(features, keys, jagged)
    return read(features, keys, jagged.to(torch.device("cuda:0")))._replace(
        devices=expected.devices
    )


def pytest_configure():
    import zch.opening

    zch.opening.place, tensors.bags_for = _place, _bags_for
    collection.read_features = embedding.read_features = _read_features
    collection.read_keyed_jagged = _read_keyed_jagged
