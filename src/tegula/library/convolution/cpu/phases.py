"""Divides an axis of a CPU's convolution into ranges of results that take the same taps."""

import itertools
import math
from typing import NamedTuple

from tegula.library.convolution.geometry import Axis
from tegula.runtime.arithmetic import cdiv


class Phase(NamedTuple):
    """Along one axis: results that take the same taps. Result i reads `sources[i] + tap * slope` of the other image."""

    results: range
    sources: range
    taps: range
    slope: int

    @property
    def reach(self) -> tuple[int, int]:
        """The least and the greatest place that it reads."""
        if not (self.taps and self.results):
            return 0, 0
        across = (len(self.taps) - 1) * self.slope
        return self.sources[0] + min(across, 0), self.sources[-1] + max(across, 0)


def _of_features(axis: Axis) -> list[Phase]:
    sources = range(-axis.padding, axis.side * axis.stride - axis.padding, axis.stride)
    return [Phase(range(axis.side), sources, range(axis.taps), axis.dilation)]


def _of_image(axis: Axis) -> list[Phase]:
    """Pixel i reads the features at `(i + padding - tap * dilation) / stride`, where that is whole."""
    common = math.gcd(axis.stride, axis.dilation)
    period = axis.stride // common
    phases = []
    for tap in range(min(period, axis.taps)):
        source, pixel = divmod(tap * axis.dilation - axis.padding, axis.stride)
        if results := range(pixel, axis.size, axis.stride):
            sources = range(-source, len(results) - source)
            phases.append(Phase(results, sources, range(tap, axis.taps, period), -axis.dilation // common))
    return phases


def phases_of(axis: Axis, is_image: bool) -> list[Phase]:
    """Results that no tap reaches are in none of them."""
    return _of_image(axis) if is_image else _of_features(axis)


def without_padding(phase: Phase, size: int) -> list[Phase]:
    """Its parts, each with only the taps that read a source within that size. Some may have none."""
    results, sources, taps, slope = phase
    edges = [cdiv(edge - tap * slope - sources.start, sources.step) for tap in range(len(taps)) for edge in (0, size)]
    cuts = sorted({0, len(results), *(cut for cut in edges if 0 < cut < len(results))})
    parts = []
    for start, stop in itertools.pairwise(cuts):
        distance = sources[start] if slope > 0 else size - 1 - sources[start]  # from the edge where the taps come in
        first = max(cdiv(-distance, abs(slope)), 0)
        own = taps[first : max(cdiv(size - distance, abs(slope)), 0)]
        shift = first * slope if own else -sources[start]
        moved = range(sources[start] + shift, sources[stop - 1] + shift + 1, sources.step)
        parts.append(Phase(results[start:stop], moved, own, slope))
    return parts


def by_taps(phase: Phase, size: int) -> list[Phase]:
    """Its taps one by one, each with only the results for which it reads a source within that size."""
    results, sources, taps, slope = phase
    parts = []
    for number in range(len(taps)):
        shifted = range(sources.start + number * slope, sources.stop + number * slope, sources.step)
        first, stop = (max(cdiv(edge - shifted.start, shifted.step), 0) for edge in (0, size))
        parts.append(Phase(results[first:stop], shifted[first:stop], taps[number : number + 1], slope))
    return parts
