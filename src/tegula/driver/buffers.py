"""Arrays in a device's memory, for programs that use no framework."""

import copy
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tegula.driver import dlpack
from tegula.driver.cuda.device import CudaDevice
from tegula.driver.cuda.graphs import keep_for_graph
from tegula.driver.device import Device
from tegula.driver.listing import chosen_device
from tegula.driver.streams import current_stream
from tegula.errors import DeviceError, DtypeError, ShapeError
from tegula.ir.dtypes import dtype_named, name_of

_LONGEST_PITCH = (1 << 31) - 1  # of the driver's copies in two dimensions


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

    Reads and writes join the selected stream and wait for it. The memory is freed with its last view, or, if it was
    allocated during a graph capture, once that graph is gone too.
    """

    def __init__(self, shape: int | Iterable[int], dtype: DTypeLike, device: Device | None = None) -> None:
        self.shape = _integers(shape, "shape")
        self.strides = dlpack.row_major_strides(self.shape)
        self.dtype = _element_type(dtype)
        self.device = chosen_device(device)
        if self.nbytes >= 1 << 62:
            raise DeviceError(f"no device has memory for a buffer of shape {self.shape}")
        self.address, self._owner = self.device.allocate(self.nbytes)
        self.allocation = self.address, self.address + self.nbytes
        if isinstance(self.device, CudaDevice):
            keep_for_graph(self.device, self._stream(), self._owner)

    @classmethod
    def at(cls, address: int, shape: tuple[int, ...], dtype: np.dtype, device: Device, owner: Any = None) -> Self:
        """A row-major array in memory that is valid while `owner` is alive."""
        buffer = cls.__new__(cls)
        buffer.address = address
        buffer.shape = shape
        buffer.strides = dlpack.row_major_strides(shape)
        buffer.dtype = dtype
        buffer.device = device
        buffer._owner = owner
        buffer.allocation = address, address + buffer.nbytes
        return buffer

    @classmethod
    def from_numpy(cls, array: ArrayLike, device: Device | None = None) -> "Buffer":
        """A row-major copy of a host array."""
        array = np.asarray(array)
        buffer = cls(array.shape, array.dtype, device)
        buffer.write(array)
        return buffer

    def __repr__(self) -> str:
        return f"<Buffer {self.shape} of {self.dtype} on {self.device.name}>"

    def __copy__(self) -> "Buffer":
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view

    def __deepcopy__(self, memo: dict[int, Any]) -> "Buffer":
        return Buffer.from_numpy(self.numpy(), self.device)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be pickled, since its address means nothing elsewhere. Pickle its numpy().")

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
        view.shape = _integers(shape, "shape")
        view.strides = _integers(strides, "strides")
        view.address += _integers(offset, "offset")[0] * self.dtype.itemsize
        if len(view.shape) != len(view.strides):
            raise ShapeError(f"the shape {view.shape} and the strides {view.strides} differ in length")
        if view.size and view.address + view._span() * self.dtype.itemsize > self.allocation[1]:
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

    def _stream_to_wait_for(self, action: str) -> int:
        stream = self._stream()
        if isinstance(self.device, CudaDevice) and self.device.capture(stream):
            raise DeviceError(f"{action} waits for the GPU, which a graph capture cannot. Do it outside the capture.")
        return stream

    def _rows(self) -> Iterator[tuple[int, int, int, int]]:
        """The elements, and no gap between them, as sets of rows: an offset, a pitch and a width in bytes, a count."""
        size = self.dtype.itemsize
        pairs = zip(self.strides, self.shape, strict=True)
        axes = sorted((stride * size, side) for stride, side in pairs if stride and side > 1)
        width = size
        while axes and axes[0][0] <= width:
            step, side = axes.pop(0)
            width += step * (side - 1)
        pitch, count = axes.pop(0) if axes and axes[0][0] <= _LONGEST_PITCH else (width, 1)
        for offsets in itertools.product(*(range(0, step * side, step) for step, side in axes)):
            yield sum(offsets), pitch, width, count

    def _within(self, span: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, span, 0, [stride * self.dtype.itemsize for stride in self.strides])

    def numpy(self) -> np.ndarray:
        """A row-major copy on the host."""
        span = np.empty(self._span(), self.dtype)
        self.device.copy(span.ctypes.data, self.address, span.nbytes, self._stream_to_wait_for("reading a buffer"))
        return np.asarray(self._within(span), order="C")

    def _on_host(self) -> np.ndarray:
        """The very elements of a buffer that is in the host's memory."""
        memory = dlpack.shown_to_numpy(self.address, self.dtype.itemsize, self.shape, self.strides, read_only=False)
        return memory.view(self.dtype)

    def write(self, values: ArrayLike) -> None:
        """Copies host values in, converted and broadcast as in NumPy's `array[...] = values`."""
        span = np.empty(self._span(), self.dtype)
        try:
            self._within(span)[...] = values
        except (OverflowError, TypeError, ValueError) as error:
            raise ShapeError(f"cannot write these values to {self}: {error}") from None
        if not self.size:
            return
        if not isinstance(self.device, CudaDevice):
            self._on_host()[...] = self._within(span)
            return
        stream = self._stream_to_wait_for("writing to a buffer")
        for offset, pitch, width, count in self._rows():
            if count == 1:
                self.device.copy_async(self.address + offset, span.ctypes.data + offset, width, stream)
            else:
                self.device.upload_rows(self.address + offset, span.ctypes.data + offset, pitch, width, count, stream)
        self.device.synchronize(stream)

    def zero(self) -> None:
        """Sets every element to zero, in the stream's order. The host does not wait."""
        if not self.size:
            return
        if not isinstance(self.device, CudaDevice):
            self._on_host()[...] = 0
            return
        for offset, pitch, width, count in self._rows():
            if count == 1:
                self.device.fill(self.address + offset, 0, width, self._stream())
            else:
                self.device.zero_rows(self.address + offset, pitch, width, count, self._stream())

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
        if isinstance(self.device, CudaDevice) and stream != -1:
            ours = self._stream()
            theirs = 0 if stream is None or stream == 1 else stream
            # A graph cannot wait for work outside it. That must have finished before it is replayed.
            if ours != theirs and (self.device.is_capturing(ours) or not self.device.is_capturing(theirs)):
                self.device.order(ours, theirs)
        tensor = dlpack.Tensor(self.address, self.dtype, self.shape, self.strides, *place, False, self._owner)
        return dlpack.make_capsule(tensor, versioned=max_version is not None and max_version[0] >= 1)
