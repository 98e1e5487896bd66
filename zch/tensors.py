"""Between users' tensors and the client's arrays, on the host or on a GPU."""

import contextlib
import itertools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from zch.core.batch import Bags, HostBatch, bounds_of, check_lookup_size
from zch.core.ids import as_ids, is_plain, ready_array
from zch.core.native import Floats, Int64s
from zch.core.schema import TableSet
from zch.core.tracing import refuse_tracing
from zch.engine.cuda.bags import GpuBags, joined_ids
from zch.engine.cuda.batch import GpuBatch
from zch.engine.cuda.gpu import Gpu
from zch.engine.cuda.startup import usable_gpu
from zch.engine.tensor.copies import download
from zch.errors import InvalidInput
from zch.limits import MAX_IDS_PER_CALL
from zch.tables import Table

CPU = torch.device("cpu")
Shape = tuple[int, ...]
AnyBatch = HostBatch | GpuBatch
_DTYPE, _SHAPE, _IS_CPU = map(operator.attrgetter, ("dtype", "shape", "is_cpu"))
_KIND = operator.attrgetter("device", "layout", "is_nested")
_ID_DTYPES = {torch.int64, torch.int32}
# Those whose memory holds their values. A subclass's may hold anything.
PLAIN_TYPES = {torch.Tensor}


def devices_of(values: Sequence[Any]) -> list[torch.device]:
    if set(map(type, values)) == {torch.Tensor} and all(map(_IS_CPU, values)):
        return [CPU] * len(values)
    return list(map(device_of, values))


def device_of(values: Any) -> torch.device:
    return values.device if isinstance(values, torch.Tensor) else CPU


def are_all_on(device: torch.device, devices: Sequence[torch.device]) -> bool:
    return devices.count(device) == len(devices)


def gpu_of(values: Sequence[Any]) -> Gpu | None:
    """The GPU whose kernels take these integer tensors where they are. Else the host takes them.

    It also takes whatever is unusual or wrong, so that all checks and their messages are there.
    """
    if not values or not set(map(type, values)) <= PLAIN_TYPES or values[0].is_cpu:
        return None
    if not (_are_dense_on_one_device(values) and set(map(_DTYPE, values)) <= _ID_DTYPES):
        return None
    if sum(map(torch.Tensor.numel, values)) > MAX_IDS_PER_CALL:
        return None
    refuse_tracing()
    return usable_gpu(values[0].device)


def _are_dense_on_one_device(values: Sequence[torch.Tensor]) -> bool:
    device = values[0].device
    return set(map(_KIND, values)) == {(device, torch.strided, False)} and device.type != "meta"


def batch_of(tables: TableSet, bags: Bags | GpuBags, world_size: int) -> AnyBatch:
    if isinstance(bags, GpuBags):
        return GpuBatch(tables, bags, world_size)
    return HostBatch(tables, bags, world_size)


def sharded_among(values: Sequence[Any]) -> list[bool]:
    """Which are DTensors. None is, unless someone has made that slow import."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return list(map(isinstance, values, itertools.repeat(kind)))


def on_host_together(values: Sequence[Any]) -> Sequence[Any]:
    """The integer tensors of a GPU come in one copy, as each would make the host wait."""
    if all([value.is_cpu for value in values if type(value) in PLAIN_TYPES]):
        return values
    by_device: dict[torch.device, list[int]] = {}
    for at, value in enumerate(values):
        on_gpu = type(value) in PLAIN_TYPES and not value.is_cpu and is_plain(value)
        if on_gpu and value.dtype in _ID_DTYPES and value.numel() <= MAX_IDS_PER_CALL:
            by_device.setdefault(value.device, []).append(at)
    moved = list(values)
    for places in by_device.values():
        flat = torch.from_numpy(download(torch.cat([values[at].reshape(-1) for at in places])))
        for at, part in zip(places, flat.split([values[at].numel() for at in places]), strict=True):
            moved[at] = part.view(values[at].shape)
    return moved


def _all_are(values: Sequence[Any], dtype: torch.dtype) -> bool:
    return set(map(type, values)) <= PLAIN_TYPES and set(map(_DTYPE, values)) == {dtype}


def ids_for(table: str, values: Any) -> Int64s:
    """In the shape that they were given in."""
    return as_ids(values, f"the IDs for table {table!r}")


def bags_for(
    tables: TableSet, values: Sequence[Any], returns_rows: bool
) -> tuple[Bags | GpuBags, list[Shape]]:
    """The IDs for each feature's table, end to end, and the shapes that they came in."""
    if (gpu := gpu_of(values)) is not None:
        bounds = _checked_bounds(tables, list(map(torch.Tensor.numel, values)), returns_rows)
        bags = GpuBags.unpooled(gpu, joined_ids(values), bounds[:-1], np.diff(bounds))
        return bags, list(map(tuple, map(_SHAPE, values)))
    # The usual case, flat int64 tensors on one device, takes no Python call per table.
    with contextlib.suppress(RuntimeError, TypeError):
        if _all_are(values, torch.int64) and set(map(torch.Tensor.dim, values)) == {1}:
            refuse_tracing()
            sizes = list(map(torch.Tensor.numel, values))
            if max(sizes) <= MAX_IDS_PER_CALL:
                bounds = _checked_bounds(tables, sizes, returns_rows)
                flat = download(torch.cat(list(values)))
                return Bags(flat, bounds[:-1], bounds[1:]), list(zip(sizes, strict=True))
    pairs = zip(tables.by_feature, on_host_together(values), strict=True)
    arrays = [ids_for(table.name, ids) for table, ids in pairs]
    _checked_bounds(tables, [array.size for array in arrays], returns_rows)
    return Bags.unpooled(arrays), [array.shape for array in arrays]


def _checked_bounds(tables: TableSet, sizes: list[int], returns_rows: bool) -> Int64s:
    """Before anything is allocated."""
    if returns_rows:
        check_lookup_size(sum(map(operator.mul, sizes, tables.feature_dims)))
    return bounds_of(sizes)


def gradients_for(
    tables: TableSet, values: Sequence[Any], shapes: Sequence[Shape]
) -> Sequence[Floats | torch.Tensor]:
    """Each feature's `rows_for`."""
    # The usual case, whole float32 tensors on one device, takes no Python call per table.
    with contextlib.suppress(RuntimeError, TypeError):
        if _all_are(values, torch.float32) and all(map(torch.Tensor.is_contiguous, values)):
            expected = list(map(operator.add, shapes, zip(tables.feature_dims, strict=True)))
            if values[0].is_cpu:
                arrays = list(map(torch.Tensor.numpy, values))
                if list(map(_SHAPE, arrays)) == expected:
                    return arrays
            elif _are_dense_on_one_device(values) and list(map(_SHAPE, values)) == expected:
                return values
    parts = zip(tables.by_feature, values, shapes, strict=True)
    return [rows_for(table, "gradients", rows, shape, table.dim) for table, rows, shape in parts]


def rows_for(
    table: Table, what: str, values: Any, of_ids: Shape, width: int
) -> Floats | torch.Tensor:
    """One float32 row per ID, flat, on the input's device. It may share the input's memory."""
    shape, size = (*of_ids, width), math.prod(of_ids)
    ready: Floats | None = ready_array(values, torch.float32)
    if ready is not None and ready.shape == shape:
        return ready.reshape(size, width)
    where = f"table {table.name!r}: {what}"
    if isinstance(values, torch.Tensor):
        if values.is_complex() or not is_plain(values):
            raise InvalidInput(f"{where} must be a dense tensor of real numbers")
    elif np.ma.is_masked(values):
        raise InvalidInput(f"{where} must have no masked entries; fill them")
    else:
        try:
            values = np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InvalidInput(f"{where} must be a tensor of shape {shape}: {error}") from None
    if tuple(values.shape) != shape and (size or 0 not in values.shape):
        raise InvalidInput(
            f"{where} must have shape {shape}, one row per ID, not {tuple(values.shape)}"
        )
    if isinstance(values, torch.Tensor) and not values.is_cpu:
        return values.detach().to(torch.float32).reshape(size, width)
    if isinstance(values, torch.Tensor):
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        values = values.detach().to(dtype).numpy(force=True)
    elif values.dtype.kind not in "fiu":
        raise InvalidInput(f"{where} must be real numbers, not {values.dtype}")
    return _as_float32(values).reshape(size, width)


def _as_float32(values: Any) -> Floats:
    """Rounds to nearest, whatever `torch.set_flush_denormal` has done to this thread."""
    with np.errstate(over="ignore", under="ignore"):  # The infinities are refused later.
        rows: Floats = np.require(values, np.float32, ("C", "A", "E"))
        if values.dtype.kind == "f" and values.itemsize > 4 and np.float32(2.0**-140) == 0:
            # A denormal's bits are its multiple of 2^-149, and the flushed zero kept its sign.
            tiny = np.abs(values) < 2.0**-126
            multiples = np.rint(np.abs(values[tiny]) * 2.0**149).astype(np.uint32)
            rows.view(np.uint32)[tiny] |= multiples
    return rows


def host_rows_for(table: Table, what: str, values: Any, of_ids: Shape, width: int) -> Floats:
    rows = rows_for(table, what, values, of_ids, width)
    return download(rows) if isinstance(rows, torch.Tensor) else rows
