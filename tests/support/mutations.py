"""Small random changes to bytes, arrays, JSON and protobuf messages."""

import copy
import json
import math

import numpy as np

INTEGERS = [0, 1, 2, 3, 4, 383, 384, 767, 768, 16_384, 10**12] + [
    2**bits + off for bits in (8, 16, 27, 31, 32, 48, 53, 62, 63, 64) for off in (-3, -2, -1, 0)
]
FLOATS = [0.0, -0.0, -1.0, 0.999999999, 1.0, 1e-45, 3e38, 1e39, 1e308, math.inf, math.nan]
TEXTS = [
    *["", " ", "\0", "é" * 200, "x" * 5000, "../x", "plain", "adam", "full", "lru", "lfu"],
    *["SGD", "Adam", "Normal", "I64", "F32", "U8", "BF16", "BOOL", "0", "structure", "cuda:0"],
    *["tensor", "array", "int", "float", "bytes", "dtype", "device", "size", "set", "counter"],
]
# The arrays of a flat batch, by field.
_FLAT_DTYPES = {
    **dict.fromkeys(("tables", "ids"), "<i8"),
    **dict.fromkeys(("dims", "sizes", "counts", "state_dims"), "<u4"),
    **dict.fromkeys(("rows", "state"), "<f4"),
    **dict.fromkeys(("lr", "momentum"), "<f8"),
}
_DEEP = "<nested beyond the recursion limit>"


def an_integer(random, near):
    return random.choice([near + 1, near - 1, near * 2, -near, *random.sample(INTEGERS, 4)])


def mutate_bytes(random, data):
    data = bytearray(data or b"\0")
    at, span = random.randrange(len(data)), random.choice([1, 2, 8, 64])
    match random.randrange(7):
        case 0 | 1:
            data[at] ^= 1 << random.randrange(8)
        case 2:
            data[at : at + span] = random.randbytes(len(data[at : at + span]))
        case 3:
            data[at : at + span] = b"\xff" * len(data[at : at + span])
        case 4:
            del data[at : at + span]
        case 5:
            data[at:at] = data[random.randrange(len(data)) :][:span]
        case _:
            del data[at:]
    return bytes(data)


def mutate_elements(random, data, dtype):
    """Keeps the length, so that the values get past the checks of shapes."""
    array = np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize).copy()
    if not array.size:
        return data
    # In a sparse array, such as a summary, the few elements in use matter most.
    used = np.flatnonzero(array.view(f"u{array.itemsize}")).tolist()
    at = random.choice(used) if used and random.random() < 0.5 else random.randrange(array.size)
    if random.random() < 0.25:
        array[at] = random.choice(array)
    elif array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            array[at] = random.choice(FLOATS)
    else:
        value = an_integer(random, int(array[at])) % 256**array.itemsize
        array.view(f"u{array.itemsize}")[at] = value
    return array.tobytes() + data[array.nbytes :]


def mutate_json(random, value):
    """A copy with one node replaced, dropped or repeated."""
    root = [copy.deepcopy(value)]
    places = list(_places(root))
    parent, key = random.choice(places)
    old, choice = parent[key], random.random()
    if choice < 0.1 and parent is not root:
        del parent[key]
    elif choice < 0.15 and isinstance(parent, list):
        parent.append(old)
    elif choice < 0.25:
        donor, donor_key = random.choice(places)
        parent[key] = copy.deepcopy(donor[donor_key])
    elif choice < 0.8 and (type(old) is int or old is None):
        parent[key] = an_integer(random, old or 0)
    elif choice < 0.8 and isinstance(old, float | str):
        parent[key] = random.choice(FLOATS if isinstance(old, float) else [*TEXTS, "\ud800"])
    else:
        parent[key] = random.choice([None, True, [], {}, [old], {"kind": old}, 10**400, 0.5, _DEEP])
    return root[0]


def mutate_json_text(random, data):
    """Bytes that are no JSON come back as they are."""
    try:
        return json_text(mutate_json(random, json.loads(data))).encode()
    except (ValueError, RecursionError):
        return data


def json_text(value):
    text = json.dumps(value, sort_keys=False, separators=(",", ":"))
    return text.replace(f'"{_DEEP}"', "[" * 5000 + "]" * 5000)


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _places(node[key])


def mutate_message(random, message):
    """Changes one field, at any depth, in place."""
    if not (fields := list(_fields(message))):
        return
    # Most changes to a header are refused at the door, and would hide the checks behind it.
    weights = [4 if f.name in ("data", "tables_json") or _is_flat(f) else 1 for _, f in fields]
    owner, field = random.choices(fields, weights)[0]
    old = getattr(owner, field.name)
    if random.random() < 0.1:
        owner.ClearField(field.name)
    elif hasattr(old, "append"):
        _mutate_repeated(random, old, field)
    elif field.message_type is None:
        setattr(owner, field.name, _scalar(random, owner, field, old))
    elif owner.HasField(field.name):
        owner.ClearField(field.name)
    else:
        old.SetInParent()


def _is_flat(field):
    return field.type == field.TYPE_BYTES and field.name in _FLAT_DTYPES


def _fields(message):
    for field in message.DESCRIPTOR.fields:
        yield message, field
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in value if hasattr(value, "append") else [value]:
                yield from _fields(inner)


def _mutate_repeated(random, items, field):
    at, choice = random.randrange(len(items) or 1), random.random()
    texts = field.type == field.TYPE_STRING
    if not items:
        items.add() if field.message_type else items.append("x" if texts else 1)
    elif choice < 0.25:
        del items[at]
    elif choice < 0.5 or field.message_type:
        items.append(items[at])
    else:
        items[at] = random.choice(TEXTS) if texts else an_integer(random, items[at]) % 2**64


def _scalar(random, owner, field, old):
    if field.name == "tables_json" and old.endswith("}]"):
        return mutate_json_text(random, old.encode()).decode()
    if field.name == "data" and random.random() < 0.85:
        dtype = {owner.FLOAT32: "<f4", owner.UINT32: "<u4"}.get(owner.dtype, "<i8")
        return mutate_elements(random, old, dtype)
    if _is_flat(field) and random.random() < 0.85:
        return mutate_elements(random, old, _FLAT_DTYPES[field.name])
    match old:
        case bool():
            return not old
        case int() if field.enum_type:
            return random.choice([0, 1, 2, 3, 4, 5, -1, 2**31 - 1])
        case int():
            return an_integer(random, old) % 2 ** (32 if field.type == field.TYPE_UINT32 else 64)
        case float():
            return random.choice(FLOATS)
        case str():
            return random.choice(TEXTS)
    return mutate_bytes(random, old)
