"""Our way around protobuf's copies must agree with the library, on any bytes."""

import pytest
from fuzz_support import run_rounds
from google.protobuf.message import DecodeError
from mutations import mutate_bytes
from wire_samples import SAMPLES

from zch.transport.grpc import wire


def ours(kind, data):
    message, rows = wire.parsed(kind, data)
    assert not message.HasField("rows")
    message.rows = bytes(rows)
    return message


def outcome(parse, kind, data):
    try:
        message = parse(kind, data)
    except DecodeError:
        return None
    message.ClearField("padding")
    message.rows = message.rows  # Rows that are left out count as empty ones.
    return message.SerializeToString()


def damaged(random, sample):
    """A quarter of the damage falls on the framing, and a quarter repeats fields."""
    data = sample.SerializeToString()
    match random.randrange(4):
        case 0:
            return mutate_bytes(random, data[:16]) + data[16:]
        case 1:
            other = type(sample.message)(rows=random.randbytes(random.randrange(3)))
            parts = [data, other.SerializeToString(), mutate_bytes(random, data)]
            return b"".join(random.sample(parts, 2))
    return mutate_bytes(random, data)


@pytest.mark.parametrize("name", SAMPLES)
def test_we_read_what_the_library_reads(name):
    sample = SAMPLES[name]
    kind = type(sample.message)

    def play(random):
        for _ in range(200):
            data = damaged(random, sample)
            assert outcome(ours, kind, data) == outcome(lambda k, d: k.FromString(d), kind, data)

    run_rounds(f"wire {name}", play)
