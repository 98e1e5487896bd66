"""Our own parsers, as targets for a coverage-guided fuzzer.

An input is a list of parts, such as a JSON head and its arrays. A target adds the lengths and
checksums that no fuzzer would guess. It returns whether the parser accepted the input, and raises
for anything but a clear refusal or a result that works.
"""

import contextlib
import functools
import json
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

import safetensors.numpy
import xxhash
from checkpoint_damage import signed
from fuzz_requests import check_call
from fuzz_support import refusal_of, trained_store
from google.protobuf.message import DecodeError
from journal_support import files_of, journalled
from memory_files import MemoryFiles
from mutations import mutate_elements, mutate_json_text, mutate_message
from request_samples import METHODS, Worker
from wire_samples import SAMPLES
from zch_server.replay import events_of

import zch
from zch.checkpoint.files import File
from zch.checkpoint.layout import Layout
from zch.checkpoint.manifest import MANIFEST, FileEntry, read_manifest
from zch.checkpoint.reader import open_checkpoint
from zch.checkpoint.reshard import verify
from zch.checkpoint.shard_file import ShardFile, read_layout
from zch.checkpoint.storage import Mode
from zch.core.routing import buckets_of_rank
from zch.shard.events import Received
from zch.transport.grpc import codec, wire
from zch.transport.grpc import shard_pb2 as pb

TESTS = Path(__file__).parents[1]
_SCRATCH = tempfile.TemporaryDirectory(prefix="zch-fuzz-")
_HOME = Path("/fuzz")


def mutate_json_or_array(random, parts, at):
    if parts[at].startswith(b"{"):
        return mutate_json_text(random, parts[at])
    return mutate_elements(random, parts[at], random.choice(["<i8", "<i8", "<u4", "<f4"]))


class Target(NamedTuple):
    run: Callable[[list[bytes]], bool]
    seeds: Callable[[], list[list[bytes]]]  # Inputs that are accepted.
    # Changes one part by what it means, where libFuzzer changes bytes.
    mutate: Callable[[Random, list[bytes], int], bytes] = mutate_json_or_array


def _is_accepted(call, *arguments):
    """For stored data, which only a CheckpointError may refuse."""
    error = refusal_of(call, *arguments)
    assert error is None or isinstance(error, zch.CheckpointError), repr(error)
    return error is None


@functools.cache
def _chain():
    """A base and two deltas, of a store of two shards."""
    path = Path(_SCRATCH.name, "chain")
    trained_store(path).close()
    return path


# The manifest. The one part is its text, and the files are always those of the same checkpoint.

_CHECKPOINT = TESTS / "checkpoint" / "fixtures" / "v1-deltas"


def manifest_seeds():
    return [[json.dumps(json.loads((_CHECKPOINT / MANIFEST).read_bytes())).encode()]]


def run_manifest(parts):
    files, text = MemoryFiles(), parts[0]
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        text = signed(json.loads(text)).encode()
    files.copy_in(_CHECKPOINT, _HOME)
    files.contents[_HOME / MANIFEST] = bytearray(text)

    def read():
        manifest = read_manifest(_HOME, files)
        files.contents[_HOME / MANIFEST] = bytearray(manifest.encode())
        with open_checkpoint(_HOME, files) as checkpoint:
            assert checkpoint.manifest == manifest
            verify(checkpoint)
            checkpoint.digest()

    return _is_accepted(read)


# A shard's file. The parts are its parent (empty in a base), its header, and its tensors.

_SMALL_WORLD = 256  # Rank 0 has the three crowded buckets, so its file is small.


def shard_file_seeds():
    path = Path(tempfile.mkdtemp(dir=_SCRATCH.name))
    trained_store(path, _SMALL_WORLD).close()
    seeds = []
    for layer in read_manifest(path).layers:
        data = (path / layer.shards[0].name).read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        seeds.append([(layer.parent or "").encode(), data[8:end].rstrip(), data[end:]])
    return seeds


def run_shard_file(parts):
    parent, text, tensors = [*parts, b"", b""][:3]
    parent, text = parent.decode("latin-1") or None, text + b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    state, buckets = _checkpoint_and_chunks()[0].state, buckets_of_rank(0, _SMALL_WORLD)
    checked = len(header)
    with contextlib.suppress(ValueError):
        checked = Layout.parse(header, state.tables, buckets, parent).head_bytes
    data, files = header + tensors, MemoryFiles()
    entry = FileEntry(f"extra-{'0' * 16}.safetensors", len(data), min(checked, len(data)), "")
    files.make_directory(_HOME)
    files.contents[_HOME / entry.name] = bytearray(data)

    def read():
        opened = functools.partial(File.open, _HOME / entry.name, Mode.READ, files)
        with opened() as file:
            layout = read_layout(file, entry, state.tables, buckets, parent)
        library = safetensors.numpy.load(data)
        for part in ShardFile(file.path, opened, layout, state, buckets).parts():
            ids = [id_ for chunk in part.chunks() for id_ in chunk.ids]
            assert ids == list(library.get(f"{part.name}/ids", []))
            assert ids == [id_ for at in buckets for id_ in part.read(range(at, at + 1)).ids]

    return _is_accepted(read)


# The journal. The parts are each entry's head and its arrays: a snapshot's, and then its log's.
# A head that does not begin as JSON is written with no frame, as a torn write would be.

_FRAME = struct.Struct("<4sIQQ")


def journal_seeds():
    seeds = []
    for folder in sorted((TESTS / "server" / "journal" / "fixtures" / "v1").glob("*/*")):
        data = b"".join(path.read_bytes() for path in sorted(folder.glob("*-*"), reverse=True))
        seeds.append([])
        while data:
            _, head_bytes, size, _ = _FRAME.unpack_from(data)
            payload, data = data[_FRAME.size + 8 :][:size], data[_FRAME.size + 8 + size :]
            seeds[-1] += payload[:head_bytes].rstrip(), payload[head_bytes:]
    return seeds


def _framed(head, arrays):
    if not head.startswith(b"{"):
        return head + arrays
    head += b" " * (-len(head) % 8)
    payload = head + arrays
    fields = _FRAME.pack(b"zchJ", len(head), len(payload), xxhash.xxh3_64_intdigest(payload))
    return fields + xxhash.xxh3_64_intdigest(fields).to_bytes(8, "little") + payload


def run_journal(parts):
    files, kind = {"snapshot": b"", "log": b""}, "snapshot"
    for head, arrays in zip(parts[::2], [*parts[1::2], b""], strict=False):
        kind = "log" if head.startswith(b'{"kind":"log"') else kind
        files[kind] += _framed(head, arrays)
    states = []

    def recover():
        with journalled(directory) as shard:
            info, events = shard.describe(), events_of(shard.machine)
            rows = [e.chunk.weights.tobytes() for e in events if isinstance(e, Received)]
            states.append((info.version, info.staged, info.state, rows))
            codec.encode_info(info)  # What a client asks for first.

    with tempfile.TemporaryDirectory(dir=_SCRATCH.name) as name:
        directory = Path(name)
        (folder := directory / "rank-000-of-001").mkdir()
        for kind, data in files.items():
            (folder / f"{kind}-0000000001").write_bytes(data)
        before = files_of(directory)
        if not _is_accepted(recover):
            assert before.items() <= files_of(directory).items(), "a refusal changed the files"
            return False
        recover()  # As after a second restart.
    assert states[0] == states[1]
    return True


# The framing of rows. The one part is a message, which we must read as the library does.


def wire_seeds():
    return [[sample.SerializeToString()] for sample in SAMPLES.values()]


def _parsed_by_us(kind, data):
    message, rows = wire.parsed(kind, data)
    assert not message.HasField("rows")
    message.rows = bytes(rows)
    return message


def _outcome(parse, *arguments):
    try:
        message = parse(*arguments)
    except DecodeError:
        return None
    message.ClearField("padding")
    message.rows = message.rows  # Rows that are left out count as empty ones.
    return message.SerializeToString()


def run_wire(parts):
    kinds = list(SAMPLES)
    ours = [_outcome(_parsed_by_us, kind, parts[0]) for kind in kinds]
    assert ours == [_outcome(kind.FromString, parts[0]) for kind in kinds]
    return any(outcome is not None for outcome in ours)


# Requests. The parts are the name of an RPC, and the messages of one call.

# These name files or random tokens, which no stored input can know. The seeded fuzzing has them.
_UNREPEATABLE = ("Save", "PrepareLoad", "Receive", "Move")
_REQUESTS = {
    name.encode(): getattr(pb, method.input_type.name)
    for name, method in METHODS.items()
    if name not in _UNREPEATABLE
}


@functools.cache
def _checkpoint_and_chunks():
    with open_checkpoint(_chain()) as checkpoint:
        return checkpoint, list(checkpoint.chunks(buckets_of_rank(0, 2)))


def request_seeds():
    seeds = set()
    for name in _REQUESTS:
        for seed in range(6):
            with contextlib.closing(Worker(*_checkpoint_and_chunks())) as worker:
                requests = worker.valid_requests(name.decode(), Random(seed))
            seeds.add((name, *(request.SerializeToString() for request in requests)))
    return [list(seed) for seed in sorted(seeds)]


def mutate_request(random, parts, at):
    with contextlib.suppress(KeyError, DecodeError):
        message = _REQUESTS[parts[0]].FromString(parts[at])
        mutate_message(random, message)
        return message.SerializeToString()
    return parts[at]


def run_requests(parts):
    name, *messages = parts
    try:
        requests = [_REQUESTS[name].FromString(message) for message in messages or [b""]]
    except (KeyError, DecodeError):
        return False
    with contextlib.closing(Worker(*_checkpoint_and_chunks())) as worker:
        worker.valid_requests(name.decode(), Random(0))  # It stages the step for a commit.
        return check_call(worker, name.decode(), requests)


TARGETS = {
    "manifest": Target(run_manifest, manifest_seeds),
    "shard-file": Target(run_shard_file, shard_file_seeds),
    "journal": Target(run_journal, journal_seeds),
    "wire": Target(run_wire, wire_seeds),
    "requests": Target(run_requests, request_seeds, mutate_request),
}
