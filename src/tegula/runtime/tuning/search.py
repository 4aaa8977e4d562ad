"""Which of a kernel's configurations are worth a compile, which costs as much as thousands of launches.

A long list is usually every combination of a few values. Such a grid is searched one line at a time, from its middle:

    BLOCK   32  64  128  256
    2 warps      .
    4 warps  .   .   .    .     the first line. 128 wins
    8 warps          .          the next line goes through the winner, and so on until nothing gains
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tegula.ir.options import HINTS, MOST_WARPS
from tegula.language import target_info
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.config import Config
from tegula.runtime.devices import is_set
from tegula.runtime.options import strict_target
from tegula.runtime.tuning.candidates import Candidates
from tegula.runtime.tuning.tuner import Postponed, Tuner, Untimeable

Point = tuple[int, ...]

_SHORT_LIST = 16  # configurations; a search would visit most of them anyway
_CLEAR_GAIN = 0.97  # of the best time, so that noise does not choose
_WORTH_A_COMPILE = 0.04  # milliseconds. A tenth of this, 100,000 times over, pays for one
_WORTH_A_TESTS_COMPILE = 5  # milliseconds
_HEAVY_REGISTERS = 120  # of a thread, which leave room for few warps on a multiprocessor
_BUSY_WARPS = 16  # on each multiprocessor, to hide the latency of memory
_MOST_WARPS_FOR_PRODUCTS = 8  # which have all the registers between them


def search(configs: Sequence[Config], tuner: Tuner[Config]) -> None:
    """Has the tuner time every configuration, or in a grid those on the way to the fastest."""
    configs = list(dict.fromkeys(configs))
    grid = _Grid(configs) if len(configs) > _SHORT_LIST and not is_set("TEGULA_TUNE_ALL", "0") else None
    if not (grid and grid.is_dense and grid.descend(tuner) < math.inf):
        tuner.measure(configs)


def first_will_do(config: Config, tuner: Tuner[Config], candidates: Candidates) -> bool:
    """Whether a CPU only tests a GPU's program, and would have to launch it hundreds of times to win back a compile."""
    if not target_info.posing_as or strict_target():  # a strict run must know that the others fit
        return False
    tuner.measure([config])
    if tuner.time_of(config) >= _WORTH_A_TESTS_COMPILE:
        return False
    compiled, _ = candidates.launch_of(config)
    return not compiled.metadata.debug  # which compares the results of all


def _places(values: Sequence[Any]) -> list[int]:
    """Each value's place among the distinct ones. Integers go by size, and others by when they first appear."""
    if all(type(value) is int for value in values):
        return list(map(sorted(set(values)).index, values))
    texts = list(map(describe_constant, values))
    return list(map(list(dict.fromkeys(texts)).index, texts))


class _Grid:
    """The configurations as points, with an axis for each keyword."""

    def __init__(self, configs: Sequence[Config]) -> None:
        keywords = [config.all_kwargs() for config in configs]
        self.axes = list(dict.fromkeys(name for each in keywords for name in each))
        places = [_places([each.get(name) for each in keywords]) for name in self.axes]
        self.sides = [max(each) + 1 for each in places]
        self.points: dict[Point, Config] = dict(zip(zip(*places, strict=True), configs, strict=False))
        # Pruning leaves holes. With too many, lines no longer lead from one point to the others.
        self.is_dense = len(configs) == len(self.points) >= math.prod(self.sides) / 2

    def descend(self, tuner: Tuner[Config]) -> float:
        """Moves along one line after another until none gains, and gives the time that it ends at."""
        best = min(self.points, key=lambda point: math.dist(point, [side // 2 for side in self.sides]))
        start = None
        while best != start:
            start = best
            for direction in self._directions():
                line = self._line(best, direction)
                tuner.measure([self.points[point] for point in line])
                times = {point: tuner.time_of(self.points[point]) for point in line}
                if min(times.values()) < _CLEAR_GAIN * times[best]:
                    best = min(line, key=times.__getitem__)
        return tuner.time_of(self.points[best])

    def _directions(self) -> Iterator[Point]:
        """Each axis, and then each constexpr along with the warps, since a larger tile may gain only with more."""
        alone = [{name} for name in self.axes]
        with_warps = [{name, "num_warps"} for name in self.axes if name not in HINTS]
        for names in alone + with_warps:
            yield tuple(int(name in names) for name in self.axes)

    def _line(self, through: Point, direction: Point) -> list[Point]:
        reach = max(self.sides)
        pairs = list(zip(through, direction, strict=True))
        line = (tuple(place + step * slope for place, slope in pairs) for step in range(-reach, reach))
        return [point for point in line if point in self.points]


class Neighbour(Config):
    """One of the user's configurations with other warps, which the compiler must take as they are."""

    def __init__(self, origin: Config, num_warps: int) -> None:
        super().__init__(origin.kwargs, num_warps, origin.num_stages, pre_hook=origin.pre_hook)
        self.origin = origin
        self._keywords = origin.all_kwargs() | {"num_warps": num_warps, "binding_hints": True}

    def all_kwargs(self) -> dict[str, Any]:
        return dict(self._keywords)


def origin_of(config: Config) -> Config:
    return config.origin if isinstance(config, Neighbour) else config


def with_more_warps(winner: Config, tuner: Tuner[Config], candidates: Candidates) -> Config:
    """Doubles the winner's warps while that gains. A list that was made for another compiler often stops short."""
    if not candidates.device.target.startswith("sm_") or candidates.binds_hints(winner):
        return winner
    with suppress(Postponed, Untimeable):
        while tuner.time_of(winner) >= _WORTH_A_COMPILE and (warps := _promising_warps(winner, candidates)):
            neighbour = Neighbour(origin_of(winner), warps)
            if any(_is_alike(neighbour, each, candidates) for each in tuner.times if tuner.time_of(each) < math.inf):
                break
            tuner.measure([neighbour])
            if tuner.time_of(neighbour) > _CLEAR_GAIN * tuner.time_of(winner) or not candidates.builds(neighbour):
                break
            winner = neighbour
    return winner


def _is_alike(neighbour: Neighbour, config: Config, candidates: Candidates) -> bool:
    """Whether the configuration asks for the neighbour's warps, and the compiler has let it have them."""
    keywords = neighbour.origin.all_kwargs() | {"num_warps": neighbour.num_warps}
    if describe_constant(keywords) != describe_constant(config.all_kwargs()) or not candidates.builds(config):
        return False
    resources = candidates.launch_of(config)[0].artifact.cuda
    return resources is not None and resources.warps == neighbour.num_warps


def _promising_warps(config: Config, candidates: Candidates) -> int | None:
    """Twice its warps, if its threads are short of registers or its grid leaves the GPU short of warps."""
    compiled, programs = candidates.launch_of(config)
    resources = compiled.artifact.cuda
    if resources is None or resources.warps.bit_count() != 1:  # 0 for a kernel that needs its warps
        return None
    has_products = "mma" in compiled.asm["ptx"]
    if resources.warps >= (_MOST_WARPS_FOR_PRODUCTS if has_products else MOST_WARPS):
        return None
    is_sparse = not has_products and programs * resources.warps < _BUSY_WARPS * candidates.device.processors
    return 2 * resources.warps if is_sparse or resources.registers >= _HEAVY_REGISTERS else None
