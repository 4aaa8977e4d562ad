"""Under `debug`, the tuner compares what its configurations write."""

import numpy as np

from tegula.driver.device import read_bytes
from tegula.runtime.arrays import DTYPES, ArrayView
from tegula.runtime.config import Config
from tegula.runtime.launch.plan import ReadyLaunch

_SAMPLES = 8
_SAMPLE_BYTES = 1 << 19
# By width, as a share of the largest value. These let through another order of summation, and tf32.
_TOLERANCES = {8: 0.25, 16: 0.05, 32: 0.01, 64: 1e-6}


class Comparison:
    """Holds each configuration's results against those of the first that wrote the same argument."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.dissent: list[str] = []
        self._before: dict[str, np.ndarray] = {}
        self._references: dict[str, tuple[Config, np.ndarray]] = {}

    def before(self, launch: ReadyLaunch) -> None:
        self._before = {array.name: sample(array.view, self.stream) for array in launch.written}

    def after(self, launch: ReadyLaunch, config: Config) -> None:
        for array in launch.written:
            result = sample(array.view, self.stream)
            first, reference = self._references.setdefault(array.name, (config, result))
            # A heuristic may give each configuration an array of another size.
            if reference.shape == result.shape and _disagree(array.view, self._before[array.name], reference, result):
                self.dissent.append(f"{array.name!r} differs between {first!r} and {config!r}")


def sample(view: ArrayView, stream: int) -> np.ndarray:
    """The array's span on the host, or evenly spread pieces of a long one."""
    start, stop = view.span
    size = view.element.size
    if stop - start <= _SAMPLES * _SAMPLE_BYTES:
        return read_bytes(view.device, start, stop, stream).view(DTYPES[view.element])
    last = (stop - start - _SAMPLE_BYTES) // size
    firsts = [start + last * index // (_SAMPLES - 1) * size for index in range(_SAMPLES)]
    pieces = [read_bytes(view.device, first, first + _SAMPLE_BYTES, stream) for first in firsts]
    return np.concatenate(pieces).view(DTYPES[view.element])


def _disagree(view: ArrayView, before: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two samples differ by more than rounding can explain."""
    old, one, other = (each.view(f"u{each.itemsize}") for each in (before, first, second))
    if np.array_equal(one, other) or not view.element.is_float:
        return not np.array_equal(one, other)
    touched = (one != old) | (other != old)  # what neither wrote may hold anything, and must not set the scale
    with np.errstate(all="ignore"):
        one = first[touched].astype(np.float64)
        other = second[touched].astype(np.float64)
        scale = np.abs(one[np.isfinite(one)]).max(initial=0)
        return not np.allclose(one, other, rtol=0, atol=_TOLERANCES[view.element.bits] * scale, equal_nan=True)
