"""The hints next to a tuner's winner. A package's list was made for another compiler, and often lacks the best ones."""

import math
from typing import Any

from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.config import Config
from tegula.runtime.tuning.copies import Untimeable
from tegula.runtime.tuning.time_records import TimeRecord

_WORTH_TRYING = 0.01  # milliseconds. A shorter kernel's time is mostly its launch
_CLEAR_GAIN = 0.97  # of the winner's time, so that noise does not choose
_LIGHT_REGISTERS = 80  # twice as many still fit
_LIGHT_SHARED_BYTES = 56 << 10  # four blocks still fit


class Neighbour(Config):
    """One of the user's configurations with other hints, which the compiler must take as they are."""

    def __init__(self, origin: Config, num_warps: int, num_stages: int) -> None:
        super().__init__(origin.kwargs, pre_hook=origin.pre_hook)
        self.origin = origin
        self.num_warps = num_warps
        self.num_stages = num_stages
        self._keywords = origin.all_kwargs() | {"num_warps": num_warps, "num_stages": num_stages, "binding_hints": True}

    def all_kwargs(self) -> dict[str, Any]:
        return dict(self._keywords)


def origin_of(config: Config) -> Config:
    return config.origin if isinstance(config, Neighbour) else config


def best_neighbour(winner: Config, milliseconds: float, record: TimeRecord) -> Config:
    """Moves on from the winner for as long as that gains."""
    trials = record.trials
    if not trials.device.target.startswith("sm_") or milliseconds < _WORTH_TRYING or trials.is_capturing:
        return winner
    if trials.grid is None or (compiled := trials.compiled(winner)).metadata.binding_hints:
        return winner
    alike = [each for each in record.configs if describe_constant(each.kwargs) == describe_constant(winner.kwargs)]
    timed = [each for each, time in record.stored(alike).items() if time < math.inf]
    tried = {_hints_of(trials.compiled(each)) for each in (winner, *timed)}
    while hints := [each for each in _hints_beside(compiled) if each not in tried]:
        tried.update(hints)
        neighbours = [Neighbour(origin_of(winner), *each) for each in hints]
        times = record.stored(neighbours)
        try:
            times |= record.measured([each for each in neighbours if each not in times], milliseconds)
        except Untimeable:
            break
        best = min(neighbours, key=times.__getitem__)
        if times[best] > _CLEAR_GAIN * milliseconds or not trials.builds(best, load=True):
            break
        winner, milliseconds = best, times[best]
        compiled = trials.compiled(winner)
    return winner


def _hints_of(compiled: CompiledKernel) -> tuple[int, int]:
    """The warps that it really has, and its stages."""
    return compiled.artifact.cuda.warps if compiled.artifact.cuda else 0, compiled.metadata.num_stages


def _hints_beside(compiled: CompiledKernel) -> list[tuple[int, int]]:
    """The warps and stages that its resources give a chance. Each pair costs a compile."""
    resources, (warps, stages) = compiled.artifact.cuda, _hints_of(compiled)
    if resources is None or warps.bit_count() != 1:
        return []
    has_products = "mma" in compiled.asm["ptx"]
    hints = []
    if warps < (8 if has_products else 32):
        hints.append((2 * warps, stages))
    if warps > (4 if "wgmma" in compiled.asm["ptx"] else 1) and resources.registers <= _LIGHT_REGISTERS:
        hints.append((warps // 2, stages))
    if has_products and resources.shared_bytes > _LIGHT_SHARED_BYTES and stages > 1:
        hints.append((warps, min(stages - 1, 2)))
    if has_products and resources.shared_bytes <= _LIGHT_SHARED_BYTES and stages < 3:
        hints.append((warps, stages + 1))
    return hints
