"""The results of a depthwise convolution that a kernel computes together, since they read the same pixels."""

from typing import Any, NamedTuple

from tegula.library.convolution.geometry import Axis
from tegula.library.convolution.walks import AxisWalk
from tegula.runtime.arithmetic import cdiv

_MOST_TAPS = 13  # that are unrolled
_MOST_STEP = 4  # of an unrolled stride or dilation


class Run(NamedTuple):
    """Neighbouring results along one spatial axis. By default there is one, and no tap is unrolled."""

    walk: AxisWalk
    terms: tuple[tuple[tuple[int, int], ...], ...] = (((0, 0),),)  # each result's (pixel, tap) pairs
    taps: int = 1

    @property
    def keywords(self) -> dict[str, Any]:
        pixels = 1 + max(pixel for pairs in self.terms for pixel, _ in pairs)
        return {"PIXELS": pixels, "TAPS": self.taps, "TERMS": self.terms}


def run_of_features(axis: Axis, length: int) -> Run:
    terms = tuple(
        tuple((i * axis.stride + tap * axis.dilation, tap) for tap in range(axis.taps)) for i in range(length)
    )
    runs = cdiv(axis.side, length)
    reads = Axis(axis.size, runs, (length - 1) * axis.stride + axis.extent, length * axis.stride, axis.padding)
    return Run(AxisWalk(reads, Axis(axis.side, runs, length, length), (1, 0, 0)), terms, axis.taps)


def run_of_image(axis: Axis, length: int) -> Run:
    """Pixel i reads the features at `(i + padding - tap * dilation) / stride`, where that is whole."""
    step = cdiv(length, axis.stride)
    length = step * axis.stride
    before = (axis.extent - 1 - axis.padding) // axis.stride
    terms = []
    for i in range(length):
        places = [divmod(i + axis.padding - tap * axis.dilation, axis.stride) for tap in range(axis.taps)]
        terms.append(tuple((place + before, tap) for tap, (place, rest) in enumerate(places) if not rest))
    runs = cdiv(axis.size, length)
    reads = Axis(axis.side, runs, (length - 1 + axis.padding) // axis.stride + before + 1, step, before)
    return Run(AxisWalk(reads, Axis(axis.size, runs, length, length), (1, 0, 0)), tuple(terms), axis.taps)


def may_unroll(axis: Axis) -> bool:
    return axis.taps <= _MOST_TAPS and max(axis.stride, axis.dilation) <= _MOST_STEP
