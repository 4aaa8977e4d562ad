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
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.config import Config
from tegula.runtime.devices import is_set
from tegula.runtime.options import strict_target
from tegula.runtime.tuning.candidates import Candidates
from tegula.runtime.tuning.tuner import Postponed, Tuner, Untimeable

Point = tuple[int, ...]

_SHORT_LIST = 16  # configurations; a search would visit most of them anyway
_CLEAR_GAIN = 0.97  # of the best time, so that noise does not choose
_CLOSE = 1.1  # times the best, which other hints may well make up for
_WORTH_OTHER_WARPS = 0.04  # milliseconds. A tenth of this, 100,000 times over, pays for a compile
_WORTH_OTHER_STAGES = 0.1  # which gain less often
_LIGHT_SHARED_BYTES = 56 << 10  # four blocks still fit
_REGISTER_FILE = 65536  # of a multiprocessor
_WARPGROUP = 4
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
    if is_set("TEGULA_TUNE_ALL", "0"):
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
    """One of the user's configurations with other hints, which the compiler must take as they are."""

    def __init__(self, origin: Config, num_warps: int, num_stages: int) -> None:
        super().__init__(origin.kwargs, num_warps, num_stages, pre_hook=origin.pre_hook)
        self.origin = origin
        self._keywords = origin.all_kwargs() | {"num_warps": num_warps, "num_stages": num_stages, "binding_hints": True}

    def all_kwargs(self) -> dict[str, Any]:
        return dict(self._keywords)


def origin_of(config: Config) -> Config:
    return config.origin if isinstance(config, Neighbour) else config


def best_neighbour(winner: Config, tuner: Tuner[Config], candidates: Candidates) -> Config:
    """A list that was made for another compiler may lack the best hints, for its winner or for a close second."""
    if not candidates.device.target.startswith("sm_") or candidates.binds_hints(winner):
        return winner
    close = (each for each in tuner.ranked(list(tuner.times)) if tuner.time_of(each) < _CLOSE * tuner.time_of(winner))
    rivals = [each for each in close if describe_constant(each.kwargs) != describe_constant(winner.kwargs)]
    best = _climb(winner, tuner, candidates)
    if rivals and candidates.builds(rivals[0]) and not candidates.binds_hints(rivals[0]):
        return min(best, _climb(rivals[0], tuner, candidates), key=tuner.time_of)
    return best


def _climb(winner: Config, tuner: Tuner[Config], candidates: Candidates) -> Config:
    """Moves from one neighbour to the next while that gains."""
    constexprs = describe_constant(winner.kwargs)
    timed = (each for each, time in tuner.times.items() if time < math.inf)
    alike = [each for each in timed if describe_constant(each.kwargs) == constexprs and candidates.builds(each)]
    tried = {_hints_of(candidates.launch_of(each)[0]) for each in alike}
    with suppress(Postponed, Untimeable):
        while hints := [each for each in _promising(winner, tuner.time_of(winner), candidates) if each not in tried]:
            if _spills(winner, candidates):  # such code is slow to compile, and more warps will likely replace it
                hints = hints[:1]
            tried.update(hints)
            neighbours = [Neighbour(origin_of(winner), *each) for each in hints]
            tuner.measure(neighbours)
            best = min(neighbours, key=tuner.time_of)
            if tuner.time_of(best) <= _CLEAR_GAIN * tuner.time_of(winner) and candidates.builds(best):
                winner = best
    return winner


def _spills(config: Config, candidates: Candidates) -> bool:
    resources = candidates.launch_of(config)[0].artifact.cuda
    return resources is not None and resources.spilled_bytes > 0


def _hints_of(compiled: CompiledKernel) -> tuple[int, int]:
    """The warps that it really has, or 0 if it needs those that it was given, and its stages."""
    resources = compiled.artifact.cuda
    return resources.warps if resources else 0, compiled.metadata.num_stages


def _promising(config: Config, milliseconds: float, candidates: Candidates) -> Iterator[tuple[int, int]]:
    """The warps and stages that its resources give a chance, as far as its time pays for their compiles."""
    compiled, programs = candidates.launch_of(config)
    resources = compiled.artifact.cuda
    warps, stages = _hints_of(compiled)
    if resources is None or warps.bit_count() != 1 or milliseconds < _WORTH_OTHER_WARPS:
        return
    has_products = "mma" in compiled.asm["ptx"]
    if has_products:
        has_few_warps = warps < _WARPGROUP
    else:
        has_few_warps = programs * warps < _BUSY_WARPS * candidates.device.processors
    has_room = warps < (_MOST_WARPS_FOR_PRODUCTS if has_products else MOST_WARPS)
    if has_room and (has_few_warps or resources.registers >= _HEAVY_REGISTERS):
        yield 2 * warps, stages
    if has_products and milliseconds >= _WORTH_OTHER_STAGES:
        # A shallow ring makes room for more blocks, and a small one may as well be deeper.
        # One stage is no ring at all, which cannot pay where the registers hold only one block anyway.
        fewest = 1 if 2 * resources.registers * resources.threads <= _REGISTER_FILE else 2
        if resources.shared_bytes > _LIGHT_SHARED_BYTES and stages > fewest:
            yield warps, min(stages - 1, 2)
        if resources.shared_bytes <= _LIGHT_SHARED_BYTES and stages < 3:
            yield warps, stages + 1
