"""The hashes and initial vectors of docs/formats.md, in operations that ONNX has too.

Tensors are signed, so each unsigned constant is written as the int64 with its bits. Products wrap
around. ONNX cannot read a float's bits, nor count on a float32 square root being exact.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_LN2 = math.log(2)
_SERIES = (2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)
_CENTRE = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
           -0.00125372503, -0.00417768164, 0.246640727, 1.50140941)  # fmt: skip
_TAIL = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
         -0.0076224613, 0.00943887047, 1.00167406, 2.83297682)  # fmt: skip


def signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def bits(x: Tensor, first: int, stop: int = 64) -> Tensor:
    """Those bits of each value, as a number that is not negative."""
    return (x >> first) & ((1 << (stop - first)) - 1)


def mix(x: Tensor) -> Tensor:
    x = (x ^ bits(x, 30)) * signed(0xBF58476D1CE4E5B9)
    x = (x ^ bits(x, 27)) * signed(0x94D049BB133111EB)
    return x ^ bits(x, 31)


def bucket_of_mixed(mixed: Tensor) -> Tensor:
    """The unsigned value modulo 768, which is 3 * 256."""
    return bits(mixed, 8) % 3 * 256 + (mixed & 255)


def word_offsets(dim: int) -> Tensor:
    """What each pair of a row's columns adds to its stream."""
    return torch.tensor([signed(k * 0x9E3779B97F4A7C15) for k in range(1, (dim + 3) // 2)])


def uniform(streams: Tensor, offsets: Tensor, dim: int) -> Tensor:
    """A row of draws between -1 and 1 for each stream."""
    words = mix(_stored(streams)[:, None] + offsets)
    halves = torch.stack([bits(words, 8, 32), bits(words, 40)], 2).flatten(1)[:, :dim]
    with_sign = (halves ^ 2**23) - 2**23
    return _stored((with_sign | 1).float() * 2.0**-23)


def normal_quantile(u: Tensor) -> Tensor:
    w = _stored(-_log((1 - u) * (1 + u)))
    root = w.abs().double().sqrt().float()
    return 1.41421354 * (torch.where(w < 5, _poly(_CENTRE, w - 2.5), _poly(_TAIL, root - 3)) * u)


def nearest_bfloat16(x: Tensor) -> Tensor:
    """As float32. A compiler would drop a cast there and back, so this is Veltkamp's split."""
    most = torch.finfo(torch.bfloat16).max
    wide = x.clamp(-most, most).double()
    scaled = wide * 2.0**45 + wide
    denormal = (wide * 2.0**100 * 2.0**33).round() * 2.0**-100 * 2.0**-33
    return torch.where(wide.abs() < 2.0**-126, denormal, scaled - (scaled - wide)).float()


def _log(x: Tensor) -> Tensor:
    """For 2^-64 < x < 2."""
    # A float32 is a power of two or 2^-24 away from one, far more than float64's errors here. So
    # these are its very exponent and mantissa.
    exponent = (x.double().log() / _LN2 + (64 + 2.0**-32)).long() - 64
    mantissa = (x.double() * (exponent.double() * -_LN2).exp()).float()
    s = _stored((mantissa - 1) / (mantissa + 1))
    return exponent.float() * 0.693147182 + s * _poly(_SERIES, s * s)


def _stored(x: Tensor) -> Tensor:
    """A copy. Inductor would else trace the formula anew for each use, which takes minutes."""
    return torch.zeros_like(x).index_put((torch.arange(x.shape[0], device=x.device),), x)


def _poly(coefficients: Sequence[float], x: Tensor) -> Tensor:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value
