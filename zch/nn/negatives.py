"""`Negatives`: draws IDs by their counts. docs/formats.md gives the formula."""

import decimal
import functools
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from zch import checks, limits
from zch.client import records
from zch.core.ids import hash_text
from zch.core.native import Float64s, Int64s
from zch.core.tracing import untraceable
from zch.nn.frozen import formulas
from zch.nn.frozen.freezer import Freezer
from zch.nn.module import Freezable
from zch.nn.torch_internals import eager
from zch.store import Store, client_of

# Decimal arithmetic gives the same digits on every machine, and libm does not.
_EXACT = decimal.Context(prec=20)
_GOLDEN = formulas.signed(0x9E3779B97F4A7C15)
_MOST_POWER = 16


class Negatives(torch.nn.Module, Freezable):
    """Draws IDs that have a row, in proportion to `count ** power`. Read them with `count=False`.

    The draws follow from the store's seed and step, so every trainer gets the same ones. Its
    `state_dict` holds the counts that it last read: with that, a resumed run draws the same too.

    Args:
        power: 0 draws all IDs alike, and 1 as often as they have occurred.
        refresh: It reads the table's counts again after so many steps. Until then it may draw IDs
            that have lost their rows.
    """

    where: torch.Tensor  # Empty. It follows `to(device)`.

    def __init__(
        self, store: Store, table: str, *, power: float = 0.75, refresh: int = 100
    ) -> None:
        super().__init__()
        self._store, self._table = store, client_of(store).session.table(table).name
        self._power = checks.real("power", power, low=-_MOST_POWER, below=_MOST_POWER)
        self._refresh = checks.integer("refresh", refresh, 1, limits.MAX_CLOCK)
        self._urn, self._period = _Urn(np.empty((0, 2), np.int64), self._power), -1
        self._step, self._calls = -1, 0
        self.register_buffer("where", torch.empty(0, dtype=torch.int64), persistent=False)

    @eager
    def forward(self, n: int) -> tuple[torch.Tensor, torch.Tensor]:
        """`n` IDs, with repeats, and the log of each one's probability in one draw.

        If the table had no row when it last looked, both are empty.
        """
        n = checks.integer("the number of negatives", n, 0, limits.MAX_IDS_PER_CALL)
        step = self._store.step
        if (period := self._period_of(step)) != self._period or not self._urn.ids.size:
            lines = client_of(self._store).read(
                lambda session: records.counts(session, self._table)
            )
            self._urn, self._period = _Urn(lines, self._power), period
        self._step, self._calls = step, self._calls + 1 if step == self._step else 1
        key = hash_text(f"negatives {self._store.seed} {step} {self._calls} {self._table}")
        ids, log_q = self._urn.draw(_uniform(key, 2 * n if self._urn.ids.size else 0))
        device = self.where.device
        return torch.from_numpy(ids).to(device), torch.from_numpy(log_q).float().to(device)

    def _period_of(self, step: int) -> int:
        """Its first step. A young table changes fast, so periods also begin at 1, 2, 4, 8..."""
        if step >= self._refresh:
            return step - step % self._refresh
        return (1 << step.bit_length()) // 2

    def get_extra_state(self) -> torch.Tensor:
        head = [self._period, self._step, self._calls]
        return torch.from_numpy(np.concatenate([head, self._urn.lines()], axis=None))

    def set_extra_state(self, state: Any) -> None:
        values = state.cpu().numpy()
        self._period, self._step, self._calls = values[:3].tolist()
        self._urn = _Urn(values[3:].reshape(-1, 2), self._power)

    def _frozen(self, freezer: Freezer) -> torch.nn.Module:
        return torch.nn.Module()  # It serves only training.

    def __prepare_scriptable__(self) -> None:
        raise untraceable("torch.jit.script")

    def extra_repr(self) -> str:
        return f"{self._table!r}, power={self._power}, refresh={self._refresh}"


class _Urn:
    """IDs in groups of equal count. A draw picks a group by its mass, and then one of its IDs."""

    def __init__(self, lines: Int64s, power: float) -> None:
        """The lines of (id, count) go by falling count, and then by ID."""
        self.ids = lines[:, 0].copy()
        self._starts = np.flatnonzero(np.diff(lines[:, 1], prepend=0))
        self._counts, self._sizes = lines[self._starts, 1], np.diff(self._starts, append=len(lines))
        weights, logs = (
            np.array([_weight(c, power) for c in self._counts.tolist()]).reshape(-1, 2).T
        )
        self._ends = np.cumsum(weights * self._sizes)
        self._total = float(self._ends[-1]) if len(lines) else 1.0
        self._log_q = logs - float(_EXACT.ln(Decimal(self._total)))

    def lines(self) -> Int64s:
        return np.column_stack([self.ids, self._counts.repeat(self._sizes)])

    def draw(self, uniform: Float64s) -> tuple[Int64s, Float64s]:
        """Each draw takes two of the numbers."""
        groups = self._ends[:-1].searchsorted(uniform[::2] * self._total, side="right")
        members = (uniform[1::2] * self._sizes[groups]).astype(np.int64)
        return self.ids[self._starts[groups] + members], self._log_q[groups]


@functools.lru_cache(2**16)
def _weight(count: int, power: float) -> tuple[float, float]:
    """`count ** power`, and its log."""
    log = _EXACT.multiply(_EXACT.ln(count), Decimal(power))
    return float(_EXACT.exp(log)), float(log)


def _uniform(key: int, size: int) -> Float64s:
    """From 0 up to 1, by splitmix64."""
    words = formulas.mix(torch.arange(1, size + 1, device="cpu") * _GOLDEN + formulas.signed(key))
    return (formulas.bits(words, 11).double() * 2.0**-53).numpy()
