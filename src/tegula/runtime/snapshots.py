"""What keeps tuning invisible: copies of the arrays that trials write, and a comparison of what they wrote."""

from collections.abc import Iterable
from ctypes import memmove

import numpy as np

from tegula.driver.device import Device
from tegula.errors import DeviceError
from tegula.runtime.arrays import DTYPES, ArrayView
from tegula.runtime.interpreted import merged

_SAMPLES, _SAMPLE_BYTES = 8, 1 << 19
# By width, as a share of the largest value. These let through another order of summation, and tf32.
_TOLERANCES = {8: 0.25, 16: 0.05, 32: 0.01, 64: 1e-6}


def copy_bytes(home: Device | None, destination: int, source: int, size: int, stream: int) -> None:
    """Between any two of the host and the device, if there is one."""
    if home:
        home.copy(destination, source, size, stream)
    else:
        memmove(destination, source, size)


class Snapshot:
    """The present contents of some arrays of one device, which `restore` puts back."""

    def __init__(self, views: Iterable[ArrayView], stream: int) -> None:
        self.views = [view for view in views if view.writable]
        self.home, self.stream = self.views[0].device if self.views else None, stream
        self.copies = [(start, stop - start, *self._room(stop - start)) for start, stop in self._spans()]
        for start, size, address, _ in self.copies:
            copy_bytes(self.home, address, start, size, stream)

    def _spans(self) -> Iterable[tuple[int, int]]:
        return merged([view.span for view in self.views])

    def _room(self, size: int) -> tuple[int, object]:
        if self.home:
            try:
                return self.home.allocate(size)
            except DeviceError:  # a framework may hold all of the GPU's memory
                pass
        block = np.empty(size, np.uint8)
        return block.ctypes.data, block

    def restore(self) -> None:
        for start, size, address, _ in self.copies:
            copy_bytes(self.home, start, address, size, self.stream)


def sample(view: ArrayView, stream: int) -> np.ndarray:
    """The array's span on the host, or evenly spread pieces of a long one."""
    (start, stop), size = view.span, view.element.size
    pieces = [(start, stop - start)]
    if stop - start > _SAMPLES * _SAMPLE_BYTES:
        last = (stop - start - _SAMPLE_BYTES) // size
        pieces = [(start + last * index // (_SAMPLES - 1) * size, _SAMPLE_BYTES) for index in range(_SAMPLES)]
    result = np.empty((len(pieces), pieces[0][1] // size), DTYPES[view.element])
    for row, (source, length) in zip(result, pieces, strict=True):
        if length:
            copy_bytes(view.device, row.ctypes.data, source, length, stream)
    return result.ravel()


def disagree(view: ArrayView, before: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two samples differ by more than rounding can explain."""
    old, one, other = (each.view(f"u{each.itemsize}") for each in (before, first, second))
    if np.array_equal(one, other) or not view.element.is_float:
        return not np.array_equal(one, other)
    touched = (one != old) | (other != old)  # what neither wrote may hold anything, and must not set the scale
    with np.errstate(all="ignore"):
        one, other = first[touched].astype(np.float64), second[touched].astype(np.float64)
        scale = np.abs(one[np.isfinite(one)]).max(initial=0)
        return not np.allclose(one, other, rtol=0, atol=_TOLERANCES[view.element.bits] * scale, equal_nan=True)
