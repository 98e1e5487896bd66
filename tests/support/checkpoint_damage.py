"""Ways to damage a checkpoint. All but the blind ones then repair its checksums."""

import json

import numpy as np
import safetensors.torch
import torch
import xxhash
from mutations import json_text, mutate_bytes, mutate_elements, mutate_json

COLUMNS = ("ids", "usage", "weights", "state", "pending")


def blind_manifest(random, path):
    file = path / "manifest.json"
    file.write_bytes(mutate_bytes(random, file.read_bytes()))


def blind_file(random, path):
    file = random.choice(sorted(path.glob("*.safetensors")))
    file.write_bytes(mutate_bytes(random, file.read_bytes()))


def manifest_values(random, path):
    body = body_of(path)
    key = random.choice([*body, *["tables"] * 8, "shards"])
    sign(path, {**body, key: mutate_json(random, body[key])})


def shard_summary(random, path):
    _damage_tensor(random, path, summary=True)


def shard_records(random, path):
    _damage_tensor(random, path, summary=False)


def extra_header(random, path):
    body = body_of(path)
    _damage_header(random, path, body, body["extra"])


def extra_structure(random, path):
    body = body_of(path)
    tensors = safetensors.torch.load((path / body["extra"]["name"]).read_bytes())
    structure = mutate_json(random, json.loads(tensors["structure"].numpy().tobytes()))
    text = bytearray(json_text(structure).encode())
    tensors["structure"] = torch.frombuffer(text, dtype=torch.uint8)
    _seal(path, body, body["extra"], safetensors.torch.save(tensors))


BLIND = [blind_manifest, blind_file]
SEALED = [
    manifest_values,
    shard_summary,
    shard_records,
    extra_header,
    extra_structure,
]


def _a_shard(random, body):
    return random.choice([e for layer in [body, *body.get("deltas", [])] for e in layer["shards"]])


def _split(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return data[:end], data[end:]


def _damage_header(random, path, body, entry):
    header, rest = _split((path / entry["name"]).read_bytes())
    if random.random() < 0.25:
        header = mutate_bytes(random, header)
    else:
        text = json_text(mutate_json(random, json.loads(header[8:]))).encode()
        text += b" " * (-len(text) % 8)
        header = len(text).to_bytes(8, "little") + text
    _seal(path, body, entry, header + rest)


def _damage_tensor(random, path, summary):
    body = body_of(path)
    rest = b""
    while not rest:  # A delta's file may hold no tensor.
        entry = _a_shard(random, body)
        header, rest = _split((path / entry["name"]).read_bytes())
    entries, data = json.loads(header[8:]), bytearray(rest)
    del entries["__metadata__"]

    def part(key):
        return memoryview(data)[slice(*entries[key]["data_offsets"])]

    keys = [key for key in entries if key.endswith("/buckets") == summary]
    if not keys:  # It holds only counters.
        return _damage_tensor(random, path, summary)
    key = random.choice(keys)
    dtype = "<f4" if entries[key]["dtype"] == "F32" else "<i8"
    part(key)[:] = mutate_elements(random, bytes(part(key)), dtype)
    if not summary:
        table, _, column = key.rpartition("/")
        lines = np.frombuffer(part(f"{table}/buckets"), "<u8").reshape(
            entries[f"{table}/buckets"]["shape"]
        )
        width, start = len(part(key)) // entries[key]["shape"][0], 0
        for line, end in zip(lines, lines[:, int(column == "pending")].tolist(), strict=True):
            if end > start:
                checksum = xxhash.xxh3_64_intdigest(part(key)[start * width : end * width])
                line[5 + COLUMNS.index(column)], start = checksum, end
    return _seal(path, body, entry, header + data)


def body_of(path):
    body = json.loads((path / "manifest.json").read_bytes())
    del body["checksum"]
    return body


def _seal(path, body, entry, data):
    (path / entry["name"]).write_bytes(data)
    checked = entry["checked_bytes"] + len(data) - entry["size"]
    checksum = xxhash.xxh3_64_hexdigest(data[:checked])
    entry.update(size=len(data), checked_bytes=checked, checksum=checksum)
    sign(path, body)


def sign(path, body):
    (path / "manifest.json").write_text(signed(body))


def signed(body):
    """The text of a manifest, with the right checksum in place of any that `body` has."""
    body = {key: value for key, value in dict(body).items() if key != "checksum"}
    canonical = json.dumps(body, sort_keys=True, separators=(",", ":")).encode()
    return json_text({**body, "checksum": xxhash.xxh3_64_hexdigest(canonical)})
