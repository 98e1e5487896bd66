"""docs/formats.md in NumPy and plain Python. It calls none of the product's code."""

import dataclasses
import functools
import hashlib
import json
import math
import struct

import numpy as np
import xxhash

F = np.float32
MASK = 2**64 - 1
MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB

SERIES = [F(2) / F(n) for n in (11, 9, 7, 5, 3, 1)]
CENTRE = "2.81022636e-08 3.43273939e-07 -3.5233877e-06 -4.39150654e-06 0.00021858087"
CENTRE += " -0.00125372503 -0.00417768164 0.246640727 1.50140941"
TAIL = "-0.000200214257 0.000100950558 0.00134934322 -0.00367342844 0.00573950773"
TAIL += " -0.0076224613 0.00943887047 1.00167406 2.83297682"


def signed(x):
    return (x + 2**63) % 2**64 - 2**63


def mix(x):
    x &= MASK
    x = (x ^ x >> 30) * MULTIPLIERS[0] & MASK
    x = (x ^ x >> 27) * MULTIPLIERS[1] & MASK
    return x ^ x >> 31


def bucket(id_):
    return mix(id_) % 768


def ids_in_bucket(number, count):
    """Inverts `mix` on arrays, where uint64 wraps around."""
    x = np.arange(count, dtype=np.uint64) * np.uint64(768) + np.uint64(number)
    for shift, multiplier in ((31, MULTIPLIERS[1]), (27, MULTIPLIERS[0]), (30, 1)):
        x = x ^ x >> np.uint64(shift) ^ x >> np.uint64(2 * shift)
        x = x * np.uint64(pow(multiplier, -1, 2**64))
    return x.view(np.int64).tolist()


@functools.cache
def quota(capacity):
    """In exact integers: `within` counts the ways in which a bucket gets at most q IDs."""
    ways, term, within = 768**capacity, 767**capacity, 0
    for q in range(capacity + 1):
        within += term
        if 768 * 10**6 * (ways - within) < ways:
            return q
        term = term * (capacity - q) // ((q + 1) * 767)


def horner(coefficients, x):
    value = F(coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + F(coefficient)
    return value


def quantile(u):
    half_mantissa, exponent = np.frexp((F(1) - u) * (F(1) + u))
    m, e = half_mantissa * F(2), (exponent - 1).astype(F)
    s = (m - F(1)) / (m + F(1))
    w = -(e * F(0.693147182) + s * horner(SERIES, s * s))
    tail = horner(TAIL.split(), np.sqrt(np.abs(w)) - F(3))
    return F(1.41421354) * (np.where(w < 5, horner(CENTRE.split(), w - F(2.5)), tail) * u)


def table_key(table, seed):
    return mix(xxhash.xxh64_intdigest(table.name.encode()) ^ mix(seed))


def _rounded(table, values, add):
    if table.dtype == "float32":
        return values
    bits = np.asarray(values, F).view(np.uint32)
    size = np.minimum(bits & np.uint32(0x7FFFFFFF), np.uint32(0x7F7F0000))
    return ((size + add(size)) >> 16 << 16 | bits >> 31 << 31).astype(np.uint32).view(F)


def nearest(table, values):
    return _rounded(table, values, lambda size: 0x7FFF + (size >> 16 & 1))


def dithered(table, seed, step, id_, values):
    word = mix(mix(id_) ^ mix(table_key(table, seed) + mix(step)))
    noise = [(word + (word >> 32) * column) % 2**32 >> 16 for column in range(table.dim)]
    return _rounded(table, values, lambda _: np.array(noise, np.uint32))


def initial(table, seed, id_):
    return nearest(table, _exact_initial(table, seed, id_))


def _exact_initial(table, seed, id_):
    init, kind = table.init, type(table.init).__name__
    if kind == "Zeros":
        return np.zeros(table.dim, F)
    stream = mix(mix(id_) ^ table_key(table, seed))
    words = [mix(stream + (k + 1) * 0x9E3779B97F4A7C15) for k in range((table.dim + 1) // 2)]
    u = (np.array(words, "<u8").view("<i4")[: table.dim] >> 8 | 1).astype(F) * F(2.0**-23)
    if kind == "Uniform":
        return F((init.low + init.high) / 2) + F((init.high - init.low) / 2) * u
    return F(init.mean) + F(init.std) * quantile(u)


def sum_gradients(ids, gradients):
    """{id: (sum, occurrences)}"""
    sums = {}
    for id_, row in zip(ids, gradients, strict=True):
        sums[id_] = (sums[id_][0] + row, sums[id_][1] + 1) if id_ in sums else (row, 1)
    return sums


def state_width(table):
    kind, dim = type(table.optimizer).__name__, table.dim
    if kind == "SGD":
        return dim if table.optimizer.momentum else 0
    if kind in ("Adam", "AdamW", "FTRL"):
        return 2 * dim
    return {"Adagrad": dim, "RowwiseAdagrad": 1, "RowwiseAdam": dim + 1, "Lion": dim + 1}[kind]


def square_sum(g):
    lanes = np.zeros(16, F)
    for start in range(0, g.size, 16):
        block = g[start : start + 16]
        lanes[: block.size] += block * block
    while (half := lanes.size // 2) > 0:
        lanes = lanes[:half] + lanes[half:]
    return lanes[0]


def power(base, exponent):
    result = 1.0
    for bit in reversed(f"{exponent:b}"):
        result, base = (result * base if bit == "1" else result), base * base
    return result


def ftrl(o, w, state, g, lr, step):
    if F(lr) == 0:
        return w, state
    n = state[g.size :] + g * g
    z = state[: g.size] + (g - (np.sqrt(n) - np.sqrt(state[g.size :])) / F(lr) * w)
    divisor = (F(o.beta) + np.sqrt(n)) / F(lr) + F(o.l2)
    return (np.clip(z, -F(o.l1), F(o.l1)) - z) / divisor, np.concatenate([z, n])


def lion(o, w, state, g, lr, step):
    """That of plugin_optimizers.py."""
    (b1, b2), mean = o.betas, state[:-1]
    w = w - np.sign(mean * F(b1) + g * F(1 - b1)) * F(lr)
    return w, np.append(mean * F(b2) + g * F(1 - b2), state[-1] or F(step))


def optimize(o, w, state, g, lr, step):
    """The row's new (weights, state)."""
    kind = type(o).__name__
    if kind in ("FTRL", "Lion"):
        return {"FTRL": ftrl, "Lion": lion}[kind](o, w, state, g, lr, step)
    if kind != "AdamW" and F(o.weight_decay) != 0:
        g = g + F(o.weight_decay) * w
    if kind == "SGD":
        if o.momentum:
            g = state = F(o.momentum) * state + g
        return w - F(lr) * g, state
    if kind == "Adagrad":
        state = state + g * g
        return w - F(lr) * (g / (np.sqrt(state) + F(o.eps))), state
    if kind == "RowwiseAdagrad":
        state = state + square_sum(g) / F(g.size)
        return w - (F(lr) / (np.sqrt(state) + F(o.eps))) * g, state
    b1, b2 = o.betas
    m = F(b1) * state[: g.size] + F(1 - b1) * g
    squares = square_sum(g) / F(g.size) if kind == "RowwiseAdam" else g * g
    v = F(b2) * state[g.size :] + F(1 - b2) * squares
    shrink = F(1 - lr * o.weight_decay if kind == "AdamW" else 1)
    rate, root = F(lr / (1 - power(b1, step))), F(math.sqrt(1 - power(b2, step)))
    if kind == "RowwiseAdam":
        return w - (rate / (np.sqrt(v) / root + F(o.eps))) * m, np.concatenate([m, v])
    return shrink * w - rate * (m / (np.sqrt(v) / root + F(o.eps))), np.concatenate([m, v])


def checksums(records, pending, dtype="float32"):
    """Of one bucket of one table. Both arguments map IDs to records."""
    rows = sorted(records.items())
    halves = slice(1, None, 2) if dtype == "bfloat16" else slice(None)
    columns = (
        [struct.pack("<q", id_) for id_, _ in rows],
        [struct.pack("<3q", r.count, r.step, r.clock) for _, r in rows],
        [r.weights.astype("<f4").view("<u2")[halves].tobytes() for _, r in rows],
        [r.state.astype("<f4").tobytes() for _, r in rows],
        [struct.pack("<4q", id_, r.count, r.step, r.clock) for id_, r in sorted(pending.items())],
    )
    return [xxhash.xxh3_64_intdigest(data) if data else 0 for data in map(b"".join, columns)]


def head(tables, seed, step, clock, own_clock):
    forms = []
    for table in sorted(tables, key=lambda table: table.name):
        form = dataclasses.asdict(table)
        form["optimizer"]["kind"] = type(table.optimizer).__name__
        form["init"]["kind"] = type(table.init).__name__
        del form["optimizer"]["lr"]
        if table.dtype == "float32":
            del form["dtype"]
        if form["optimizer"]["kind"] == "Lion":
            own = {"settings": {"betas": table.optimizer.betas}, "state_size": state_width(table)}
            form["optimizer"] = {"kind": "Custom", "name": "Lion", **own}
        forms.append({**form, "quota": table.capacity and quota(table.capacity)})
    form = dict(clock=clock, own_clock=own_clock, seed=seed & MASK, step=step, tables=forms)
    return json.dumps(form, sort_keys=True, separators=(",", ":"))


def digest(head_json, sums):
    """`sums` maps (table name, bucket) to checksums, where the bucket holds anything."""
    texts = [b""] * 768
    for (name, number), values in sorted(sums.items()):
        texts[number] += name.encode() + b"\0" + struct.pack("<5Q", *values)
    hashes = b"".join(map(xxhash.xxh3_128_digest, texts))
    return hashlib.sha256(head_json.encode() + hashes).hexdigest()
