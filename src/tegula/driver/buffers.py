"""Arrays in a device's memory, for programs that use no framework."""

import copy
import ctypes
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tegula.driver import dlpack
from tegula.driver.cuda import CudaDevice
from tegula.driver.device import Device
from tegula.driver.listing import chosen_device
from tegula.driver.streams import current_stream
from tegula.errors import DeviceError, DtypeError, ShapeError
from tegula.ir.dtypes import dtype_named, name_of


def _integers(values: int | Iterable[int], what: str) -> tuple[int, ...]:
    try:
        integers = tuple(map(operator.index, values if isinstance(values, Iterable) else [values]))
    except TypeError:
        raise ShapeError(f"a buffer's {what} must be integers, not {values!r}") from None
    if any(value < 0 for value in integers):
        raise ShapeError(f"a buffer's {what} cannot be negative, as in {integers}")
    return integers


def _element_type(dtype: DTypeLike) -> np.dtype:
    try:
        element = dtype_named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
        if name_of(element) in dlpack.CODES:
            return element
    except TypeError:
        pass
    raise DtypeError(f"a buffer cannot hold {dtype!r}. It takes {', '.join(dlpack.CODES)}.")


class Buffer:
    """An uninitialised row-major array, or a view of one. Strides count elements.

    Reads and writes join the selected stream and wait for it. The memory is freed with its last view.
    """

    def __init__(self, shape: int | Iterable[int], dtype: DTypeLike, device: Device | None = None) -> None:
        self.shape = _integers(shape, "shape")
        self.strides = dlpack.row_major_strides(self.shape)
        self.dtype = _element_type(dtype)
        self.device = chosen_device(device)
        if self.nbytes >= 1 << 62:
            raise DeviceError(f"no device has memory for a buffer of shape {self.shape}")
        self.address, self._owner = self.device.allocate(self.nbytes)
        self._end = self.address + self.nbytes

    @classmethod
    def from_numpy(cls, array: ArrayLike, device: Device | None = None) -> "Buffer":
        """A row-major copy of a host array."""
        array = np.asarray(array)
        buffer = cls(array.shape, array.dtype, device)
        buffer.write(array)
        return buffer

    def __repr__(self) -> str:
        return f"<Buffer {self.shape} of {self.dtype} on {self.device.name}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def as_strided(self, shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> "Buffer":
        """A view that starts `offset` elements after this one's first. It must stay within the allocation."""
        view = copy.copy(self)
        view.shape, view.strides = _integers(shape, "shape"), _integers(strides, "strides")
        view.address += _integers(offset, "offset")[0] * self.dtype.itemsize
        if len(view.shape) != len(view.strides):
            raise ShapeError(f"the shape {view.shape} and the strides {view.strides} differ in length")
        if view.size and view.address + view._span() * self.dtype.itemsize > self._end:
            raise ShapeError(
                f"a view of shape {view.shape}, strides {view.strides} and offset {offset} overruns {self}"
            )
        return view

    def transpose(self, *axes: int) -> "Buffer":
        """A view with the axes in the given order, or reversed."""
        axes = axes or tuple(reversed(range(self.ndim)))
        if sorted(_integers(axes, "axes")) != list(range(self.ndim)):
            raise ShapeError(f"{axes} is not an order of the {self.ndim} axes of {self}")
        return self.as_strided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def _span(self) -> int:
        """The number of elements from the first to the last."""
        if not self.size:
            return 0
        return 1 + sum((side - 1) * stride for side, stride in zip(self.shape, self.strides, strict=True))

    def _stream(self) -> int:
        return current_stream(self.device) or 0

    def _read_span(self) -> np.ndarray:
        span = np.empty(self._span(), self.dtype)
        self.device.copy(span.ctypes.data, self.address, span.nbytes, self._stream())
        return span

    def _within(self, span: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, span, 0, [stride * self.dtype.itemsize for stride in self.strides])

    def numpy(self) -> np.ndarray:
        """A row-major copy on the host."""
        return np.asarray(self._within(self._read_span()), order="C")

    def write(self, values: ArrayLike) -> None:
        """Copies host values in, converted and broadcast as in NumPy's `array[...] = values`."""
        row_major = self.strides == dlpack.row_major_strides(self.shape)
        span = np.empty(self.size, self.dtype) if row_major else self._read_span()  # the gaps must survive
        try:
            self._within(span)[...] = values
        except (OverflowError, TypeError, ValueError) as error:
            raise ShapeError(f"cannot write these values to {self}: {error}") from None
        self.device.copy(self.address, span.ctypes.data, span.nbytes, self._stream())

    def zero(self) -> None:
        """Sets every element to zero. Unless this is a strided view, the host does not wait."""
        if self.strides != dlpack.row_major_strides(self.shape):
            self.write(0)
        elif isinstance(self.device, CudaDevice):
            self.device.fill(self.address, 0, self.nbytes, self._stream())
        else:
            ctypes.memset(self.address, 0, self.nbytes)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a Buffer reaches NumPy by a copy. On the CPU, numpy.from_dlpack shares its memory.")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CUDA, self.device.index) if isinstance(self.device, CudaDevice) else (dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        place = self.__dlpack_device__()
        if copy or dl_device not in (None, place):
            raise BufferError("a Buffer is shared where it is, without a copy. Its numpy() method makes a host copy.")
        # The consumer's stream waits for ours. DLPack writes the default stream as 1, and "do not wait" as -1.
        consumer = 0 if stream in (None, 1) else stream
        if isinstance(self.device, CudaDevice) and consumer not in (-1, self._stream()):
            filled = self.device.event()
            filled.record(self._stream())
            filled.delay(consumer or 0)
        tensor = dlpack.Tensor(self.address, self.dtype, self.shape, self.strides, *place, False, self._owner)
        return dlpack.make_capsule(tensor, versioned=max_version is not None and max_version[0] >= 1)
