"""A refusal has the right code and names its cause."""

import math

import pytest
from gateway_support import call, lookup, refusal

ONE = {"table": "user", "ids": [1]}
BAG = ONE | {"pooling": "SUM", "lengths": [1]}


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ([{"table": "usr"}], "did you mean 'user'"),
        ([{"ids": [1]}], "there is no table ''"),
        ([{"table": "é" * 100_000}], "there is no table"),
        ([ONE, ONE | {"texts": ["a"]}], "feature 1, of table 'user': it has both ids and texts"),
        ([ONE | {"pooling": 9}], "pooling is 9"),
        ([ONE | {"lengths": [1]}], "lengths need pooling"),
        ([ONE | {"pooling": "MEAN"}], "such as [1] for one bag"),
        ([BAG | {"lengths": [2**32 - 1, 2]}], "add up to 4,294,967,297"),
        ([BAG | {"pooling": "MEAN", "weights": [1]}], "need SUM pooling, not MEAN"),
        ([BAG | {"weights": [1, 2]}], "2 weights for 1 IDs"),
        ([BAG | {"weights": [math.nan]}], "weight 0 is NaN"),
        ([ONE] * 1025, "1,025 features exceed"),
        ([{"table": "user", "ids": [0] * 2**19}] * 2 + [ONE], "1,048,577 IDs exceed"),
        ([{"table": "wide", "ids": [0] * 4097}], "bytes of rows exceed"),
        ([{"table": "wide", "pooling": "SUM", "lengths": [0] * 4097}], "bytes of rows exceed"),
    ],
)
def test_bad_features(served, features, cause):
    code, message = refusal(lookup, served.address, *features)
    assert code == "INVALID_ARGUMENT" and cause in message


def test_an_unknown_missing(served):
    code, message = refusal(lookup, served.address, ONE, missing=2)
    assert code == "INVALID_ARGUMENT" and "INITIAL or ZEROS" in message


def test_bytes_that_are_no_request(served):
    code, message = refusal(call, served.address, "Lookup", b"\xff\xff")
    assert code == "INVALID_ARGUMENT" and "gateway.proto" in message


def test_a_request_that_is_too_large(served):
    feature = {"table": "user", "texts": ["x" * 2**23]}
    assert refusal(lookup, served.address, feature)[0] == "RESOURCE_EXHAUSTED"
    assert lookup(served.address, ONE).features[0].dim == 3
