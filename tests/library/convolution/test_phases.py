"""The parts of an axis hold each product of a tap and a pixel exactly once, and none with the padding."""

import itertools

import pytest

from tegula.library.convolution.cpu.phases import by_taps, phases_of, without_padding
from tegula.library.convolution.geometry import Axis


def small_axes():
    """Some have more padding than filter, or no pixel at all."""
    for size, taps, stride, padding, dilation in itertools.product(
        (0, 1, 2, 7), *[(1, 2, 3, 4)] * 2, (0, 1, 6), (1, 2, 3)
    ):
        axis = Axis(size, 0, taps, stride, padding, dilation)
        if size + 2 * padding >= axis.extent:
            yield axis._replace(side=(size + 2 * padding - axis.extent) // stride + 1)


def true_terms(axis, is_image):
    """Each is a result, a tap and a source."""
    for feature, tap in itertools.product(range(axis.side), range(axis.taps)):
        pixel = feature * axis.stride - axis.padding + tap * axis.dilation
        if 0 <= pixel < axis.size:
            yield (pixel, tap, feature) if is_image else (feature, tap, pixel)


def terms_of(parts):
    for part in parts:
        for result, source in zip(part.results, part.sources, strict=True):
            for number, tap in enumerate(part.taps):
                yield result, tap, source + number * part.slope


@pytest.mark.parametrize("is_image", [False, True])
@pytest.mark.parametrize(("cut", "divided"), [(without_padding, "results"), (by_taps, "taps")])
def test_a_cut_keeps_every_true_term_and_no_other(cut, divided, is_image):
    for axis in small_axes():
        size = axis.side if is_image else axis.size
        terms = []
        for phase in phases_of(axis, is_image):
            parts = cut(phase, size)
            terms += terms_of(parts)
            # Each is written by one part, even if its sum is empty.
            assert [each for part in parts for each in getattr(part, divided)] == list(getattr(phase, divided)), axis
            # One launch has one stride for each loop.
            steps = {(*(each.step for each in part[:3]), part.slope) for part in (phase, *parts)}
            assert len(steps) == 1, axis
        assert sorted(terms) == sorted(true_terms(axis, is_image)), axis
