"""Fits the cost model's rates to measured times, and tells how much its choices lose."""

import gzip
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.costs.cases import Case, Convolution, Product, Setting
from tegula.backends.cuda.mma.warpgroups import Factors
from tegula.library.costs.engines import engine_for, processors_for, tiles_for
from tegula.library.costs.model import Rates, Tile, clocks

DATA = Path(__file__).with_name("h100.json.gz")
H100: Any = SimpleNamespace(target="sm_90a", processors=132, shared_bytes=227 << 10)
_MEGAHERTZ = 1755  # under load. It only scales the rates
_NOISE = 0.01  # of a long time. Larger errors count by their size, and not by its square
_JITTER = 0.3  # microseconds, which make up the noise of a short time
_INERTIA = 0.1  # keeps a rate that the times say little about near its start
_SHARE_OF_LEVEL = 0.05  # an error that all of a case's points share changes no choice, so it counts for less

Times = dict[Case, dict[Setting, float]]  # in microseconds


def save(times: Times, path: Path) -> None:
    """A line for each case."""
    lines = []
    for case, own in times.items():
        points = [[*setting, round(time, 2)] for setting, time in own.items()]
        lines.append(json.dumps([type(case).__name__, case, points]))
    path.write_bytes(gzip.compress(("[" + ",\n".join(lines) + "]\n").encode(), mtime=0))


def load(path: Path = DATA) -> Times:
    times = {}
    for kind, fields, points in json.loads(gzip.decompress(path.read_bytes())):
        fields = [tuple(field) if isinstance(field, list) else field for field in fields]
        case = (Product if kind == "Product" else Convolution)(*fields)
        times[case] = {Setting(*point[:-1]): point[-1] for point in points}
    return times


def _tile_of(setting: Setting, case: Case) -> Tile:
    """A block's share of the program's tile, as the compiler divides it."""
    problem = case.problem()
    factors = Factors(problem.element, not problem.a.along_k, not problem.b.along_k, setting.warps)
    is_divided_down = factors.cluster_axes((setting.block_m, setting.block_n), setting.blocks)[0] == -2
    down, across = (setting.blocks, 1) if is_divided_down else (1, setting.blocks)
    sides = setting.block_m // down, setting.block_n // across, setting.block_k
    return Tile(*sides, setting.warps, setting.stages, down, across)


class Sample:
    """A case with those of its timed configurations whose tiles are among its candidates."""

    def __init__(self, case: Case, times: dict[Setting, float]) -> None:
        self.case = case
        self.problem = case.problem()
        self.engine = engine_for(H100, self.problem)
        self.fastest = min(times.values())  # of all
        candidates = tiles_for(self.engine, H100, self.problem)
        offered = {tile._replace(width=0): tile for tile in candidates}
        tiles = {setting: offered.get(_tile_of(setting, case)) for setting in times}
        self.settings = [setting for setting, tile in tiles.items() if tile]
        self.times = np.array([times[setting] for setting in self.settings])
        self._tiles = np.array([tiles[setting] for setting in self.settings]).T
        self._slices = np.array([setting.slices for setting in self.settings])

    def predicted(self, rates: Rates) -> Any:
        processors = processors_for(self.engine._replace(rates=rates), H100, self.problem)
        return clocks(Tile(*self._tiles), self._slices, self.problem, processors) / _MEGAHERTZ

    def errors(self, rates: Rates) -> Any:
        """Of the logarithms. They weigh the more, the nearer a configuration comes to being the one to choose."""
        weights = (self.times.min() / self.times) ** 4
        errors = np.log(self.predicted(rates) / self.times)
        level = np.average(errors, weights=weights)
        trust = _NOISE / np.hypot(_NOISE, _JITTER / self.fastest)
        return trust * np.sqrt(weights / weights.sum() ** 0.7) * (errors - (1 - _SHARE_OF_LEVEL) * level)

    def regret(self, rates: Rates) -> float:
        """The time of the model's choice over the fastest."""
        return self.times[np.argmin(self.predicted(rates))] / self.fastest


def samples_of(times: Times) -> list[Sample]:
    samples = (Sample(case, own) for case, own in times.items())
    return [sample for sample in samples if len(sample.settings) > 1]


def fit(samples: Sequence[Sample], start: Rates, rounds: int = 10) -> Rates:
    from scipy.optimize import least_squares

    names = [name for name, rate in start._asdict().items() if rate]  # the others are for loads that threads make
    origin = np.log([getattr(start, name) for name in names])

    def errors(logarithms: Any) -> Any:
        rates = start._replace(**dict(zip(names, np.exp(logarithms), strict=True)))
        drift = _INERTIA * (logarithms - origin)
        return np.concatenate([drift, *(sample.errors(rates) for sample in samples)])

    solution = least_squares(errors, origin, loss="soft_l1", f_scale=_NOISE, max_nfev=rounds)
    rounded = (float(f"{rate:.3g}") for rate in np.exp(solution.x))
    return start._replace(**dict(zip(names, rounded, strict=True)))


def regrets(samples: Iterable[Sample], rates: Rates) -> dict[str, list[float]]:
    """By the kind of work, and for all together."""
    found = defaultdict(list)
    for sample in samples:
        for group in "all", sample.case.kind if isinstance(sample.case, Product) else "convolutions":
            found[group].append(sample.regret(rates))
    return found
