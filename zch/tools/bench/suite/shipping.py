"""Reading a trained model: from a checkpoint's files, and as an exported program."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import zch
from zch.tools.bench.processes import Hosted
from zch.tools.bench.results import Figure, Result
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Rival, Side, compared, sample
from zch.tools.bench.stores import Training
from zch.tools.bench.suite.commands import bytes_in
from zch.tools.bench.timing import seconds_of
from zch.tools.bench.traffic import Positions, seeded_normal

_FEW_IDS = 10
_DENSE_VALUES = 13  # As in Criteo's logs.
_ROUNDING = 1e-5  # A compiler may sum the dense layers in another order.


class _Lookups(Side):
    def __init__(self, options: Options, source: Any) -> None:
        super().__init__(options)
        self._source = source

    def batch(self, positions: Positions) -> dict[str, Tensor]:
        return dict(zip(self.options.names, self.ids_at(positions), strict=True))

    def work(self, batch: dict[str, Tensor]) -> list[Tensor]:
        return list(map(torch.as_tensor, self._source.lookup(batch).values()))


def mapped(options: Options) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        with Training(options) as filled:
            filled.store.save(path := Path(name))
        load = statistics.median(
            seconds_of(lambda: zch.Store.load(path).close()) for _ in range(min(3, options.rounds))
        )
        with zch.Store.load(path) as store, zch.open(path) as opened:
            ours, theirs = _Lookups(options, opened), _Lookups(options, store)
            yield from _first_lookups(ours, path, load)
            ours.work(ours.batch(sample(ours)))
            rivals = {"an embedded store": Rival(theirs, tolerance=0)}
            yield from compared("Warm lookups of zch.open", ours, rivals)


def _first_lookups(side: _Lookups, path: Path, load: float) -> Iterator[Figure]:
    ids = {name: own.numpy() for name, own in side.batch(sample(side)).items()}
    runs, factory = [], "zch.tools.bench.first_lookups:FirstLookups"
    for _ in range(side.options.rounds):
        with Hosted(factory, threads=side.options.threads) as process:
            process.begin("measure", path, ids, _FEW_IDS)
            runs.append(process.finish())
    few, whole, private = map(statistics.median, zip(*runs, strict=True))
    of_load = f"Store.load takes {load:.2f} s for {bytes_in(path) / 1e6:,.0f} MB"
    for count, seconds in ((_FEW_IDS, few), (sum(map(len, ids.values())), whole)):
        work = f"zch.open and a first lookup of {count:,} IDs, of Store.load's time"
        yield Figure(work, 100 * seconds / load, "%", f"{1e3 * seconds:.1f} ms; {of_load}")
    yield Figure("Private memory of that whole process", private / 1e6, "MB")


class _Forward(Side):
    """A model's forward pass on (dense values, IDs, lengths)."""

    def __init__(self, options: Options, model: Callable[..., Tensor]) -> None:
        super().__init__(options)
        self._model = model
        self.count_cpu_time()

    def counts(self, batch_size: int) -> list[int]:
        return self.options.ids_in_bags(batch_size)

    def batch(self, positions: Positions) -> tuple[Tensor, Tensor, Tensor]:
        sizes = torch.tensor(self.options.ids_per_sample())
        samples = len(positions[0]) // int(sizes[0])
        ids, dense = torch.cat(self.ids_at(positions)), seeded_normal(samples, _DENSE_VALUES)
        return dense, ids, sizes.repeat_interleave(samples)

    def work(self, batch: tuple[Tensor, Tensor, Tensor]) -> list[Tensor]:
        with torch.no_grad():
            return [self._model(*batch)]


class _Dlrm(torch.nn.Module):
    """TorchRec's own, behind plain tensors."""

    def __init__(self, options: Options, store: zch.Store) -> None:
        from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
        from torchrec.models.dlrm import DLRM

        from zch.torchrec.collections import EmbeddingBagCollection

        super().__init__()
        self._names, self._keyed = options.names, KeyedJaggedTensor
        configs = [EmbeddingBagConfig(1, options.dim, name) for name in options.names]
        tables = EmbeddingBagCollection(configs, store)
        self.dlrm = DLRM(tables, _DENSE_VALUES, [512, 256, options.dim], [512, 256, 1])

    def forward(self, dense: Tensor, ids: Tensor, lengths: Tensor) -> Any:
        return self.dlrm(dense, self._keyed(self._names, ids, lengths=lengths))


def frozen(options: Options) -> Iterator[Result]:
    with Training(options) as filled, tempfile.TemporaryDirectory() as folder:
        theirs = _Forward(options, model := _Dlrm(options, filled.store).eval())
        samples = torch.export.Dim("samples")
        shapes = {0: samples}, {0: torch.export.Dim("ids")}, {0: options.tables * samples}
        example = theirs.batch(sample(theirs))
        program = torch.export.export(zch.freeze(model), example, dynamic_shapes=shapes)
        package = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/m.pt2")
        ours = _Forward(options, torch._inductor.aoti_load_package(package))
        sizes = "/".join(map(str, options.pooling_factors))
        work = f"Frozen DLRM under AOTInductor, {options.tables:,} tables, bags of {sizes}"
        yield from compared(work, ours, {"the eager model": Rival(theirs, _ROUNDING)})
