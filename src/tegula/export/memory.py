"""The memory of an exported function: where each run of bytes comes from, and how to read, write and copy it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tegula.driver.device import copy_bytes, read_bytes
from tegula.driver.dlpack import row_major_strides
from tegula.errors import TegulaError
from tegula.runtime import arguments
from tegula.runtime.arrays import DTYPES, ArrayView, view_of
from tegula.runtime.streams import stream_for


class ExportError(TegulaError):
    """A function cannot be exported as it is, or its library cannot be built."""


@dataclass
class MemoryRegion:
    """Bytes that the library treats as one array: a parameter if it is public, else a workspace or a constant."""

    name: str
    view: ArrayView  # of an array in it, which for a parameter is the whole
    start: int
    stop: int
    public: bool = False
    written: bool = False
    initial: bytes | None = None  # what it must hold before the first launch, where that is not the caller's affair

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self) -> bytes:
        return read(self.view, self.start, self.stop)

    def write(self, contents: bytes) -> None:
        write(self.view, self.start, contents)


def read(view: ArrayView, start: int, stop: int) -> bytes:
    """Bytes from the device that `view` is on."""
    return read_bytes(view.device, start, stop, stream_for([view])).tobytes()


def write(view: ArrayView, start: int, contents: bytes) -> None:
    source = np.frombuffer(contents, np.uint8).ctypes.data
    copy_bytes(view.device, start, source, len(contents), stream_for([view]))


def elements(view: ArrayView, contents: bytes) -> np.ndarray:
    """The elements that `view` would have if its span held `contents`."""
    strides = [stride * view.element.size for stride in view.strides]
    return np.ndarray(view.shape, DTYPES[view.element], contents, view.address - view.span[0], strides)


def arrays_in(value: Any, name: str) -> Iterator[tuple[str, ArrayView]]:
    """The arrays in a nest of lists, tuples, dictionaries and kernels' arguments, with names such as "tiles_0_1"."""
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from arrays_in(item, f"{name}_{key}")
    else:
        yield from ((each, view_of(array, each)) for each, array in arguments.arrays_in(name, value))


def duplicate(value: Any, name: str) -> Any:
    """The same nest with a copy of each array. Copies keep their strides, are aligned, and never overlap."""
    if isinstance(value, list | tuple):
        items = [duplicate(item, name) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict):
        return {key: duplicate(item, name) for key, item in value.items()}
    return arguments.map_arrays(partial(_copy_of, name), value)


def _copy_of(name: str, array: Any) -> Any:
    view = view_of(array, name)
    start, stop = view.span
    size = view.element.size
    if view.strides == row_major_strides(view.shape) or start == stop:
        copy = view.adapter.empty(view, view.shape, view.element)
    elif hasattr(flat := view.adapter.empty(view, ((stop - start) // size,), view.element), "as_strided"):
        copy = flat.as_strided(view.shape, view.strides, (view.address - start) // size)
    else:
        copy = elements(view, flat)
    made = view_of(copy, name)
    write(made, made.span[0], read(view, start, stop))
    return copy
