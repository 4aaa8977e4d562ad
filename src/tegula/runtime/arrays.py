"""One view of any library's array, and the adapters that provide it."""

import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tegula.driver import dlpack
from tegula.driver.buffers import Buffer
from tegula.driver.cuda import CudaDevice, cuda_device
from tegula.driver.device import Device
from tegula.driver.streams import current_stream
from tegula.errors import DtypeError, LaunchError
from tegula.ir.dtypes import dtype_named, name_of
from tegula.ir.types import SCALARS, Scalar, Shape
from tegula.runtime import observers


class _Dtypes(dict[Scalar, np.dtype]):
    def __missing__(self, element: Scalar) -> np.dtype:
        return dtype_named(element.numpy)


DTYPES = _Dtypes()
BY_NUMPY_NAME = {scalar.numpy: scalar for scalar in SCALARS.values()}

# By the top-level module of an array's class. Each of these modules defines `ADAPTER`.
_FRAMEWORKS = {"torch": "torch", "jax": "jax", "jaxlib": "jax"}


class ArrayView(NamedTuple):
    address: int  # of the element at index zero
    element: Scalar
    shape: Shape
    strides: tuple[int, ...]  # in elements; they may be zero or negative
    device: Device | None  # None in the host's memory
    writable: bool
    owner: Any  # the memory is valid while this is alive
    adapter: "Adapter"

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address of an element, and the end of the highest."""
        if 0 in self.shape:
            return self.address, self.address
        low = high = 0
        for side, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (side - 1) * stride
            else:
                high += (side - 1) * stride
        size = self.element.size
        return self.address + low * size, self.address + (high + 1) * size


def element_of(dtype: np.dtype) -> Scalar:
    if element := BY_NUMPY_NAME.get(name_of(dtype)):
        return element
    if not dtype.isnative:
        raise DtypeError("its bytes are not in this machine's order. Convert it with astype(dtype.newbyteorder('=')).")
    raise DtypeError(f"kernels have no type for {dtype} elements")


class Adapter:
    """How to reach one library's arrays. This base serves whatever speaks DLPack."""

    framework = ""  # an op refuses arrays of two that have names

    # What a generated launcher runs for each array. `probe` sets its address, the start of its span and the span's
    # size. `key` lists whatever else `view` could answer or refuse differently. Both may use `names`.
    probe = (
        "{view} = {adapter}.view({array})\n{address} = {view}.address\n{start}, {size} = {view}.span\n{size} -= {start}"
    )
    key = "{view}.element.name, {view}.device, {view}.writable"
    names: ClassVar[dict[str, Any]] = {}

    def view(self, array: Any) -> ArrayView:
        kind, index = array.__dlpack_device__()
        if kind not in (dlpack.CPU, dlpack.CUDA_HOST, dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise LaunchError(f"it is on a device of DLPack type {int(kind)}, which is neither a CPU nor an NVIDIA GPU")
        device = cuda_device(index) if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED) else None
        tensor = dlpack.read_array(array, (current_stream(device) or 0) if device else None)
        element, writable = element_of(tensor.dtype), not tensor.read_only
        return ArrayView(tensor.address, element, tensor.shape, tensor.strides, device, writable, tensor.owner, self)

    def layout(self, array: Any) -> tuple[int, Any]:
        """The address, and a key for all else that an op's plan depends on. Ops call it every time, so it is quick."""
        view = self.view(array)
        return view.address, (view.element.name, view.shape, view.strides, view.device, view.writable)

    def address(self, array: Any) -> int:
        return self.layout(array)[0]

    def exchange(self, array: Any) -> tuple[int, int] | None:
        """How native code reads arrays of this one's class, if it can.

        That is by the address of DLPack's `dltensor_from_py_object_no_sync`, and by the index of a word that tells
        the rest, in the structure that the object's third word points to.
        """
        return None

    def circumstances(self, arrays: Sequence[Any]) -> Any:
        """The part of `layout` that native code cannot read, for all of an op's arrays. Some may be None."""
        return None

    def allocator(self, like: ArrayView, shape: Shape, element: Scalar) -> Callable[[], Any]:
        """`empty` with its arguments bound, for a plan to call on every run."""
        return partial(self.empty, like, shape, element)

    def permits_tf32(self, array: Any) -> bool:
        """Whether the library's own setting lets a product of this float32 array use tf32."""
        return False

    def convolves_in_tf32(self, array: Any) -> bool:
        """The same for a convolution, which may have a setting of its own."""
        return self.permits_tf32(array)

    def permuted(self, array: Any, order: Shape) -> Any:
        """A new result from `empty`, with its axes in another order and its memory as it is."""
        return array.transpose(*order)

    def autodiff(self, array: Any) -> Callable[..., Any] | None:
        """If the library is tracking the array's gradient, the function through which an op must be applied to it."""
        return None

    def times_later(self, result: Any, count: int) -> bool:
        """Whether the result is in a graph, which will now time the op that makes it whenever it runs."""
        return False

    def overwritten(self, array: Any) -> None:
        """Tells the library that an op has written into the array."""

    def stream_reader(self, device: Device) -> Callable[[], int] | None:
        """A function that gives the library's current stream on a GPU, if it has such a thing."""
        return None

    def on_stream(self, view: ArrayView, stream: int) -> AbstractContextManager[Any]:
        """Inside it, the library works and allocates on this stream of the view's device."""
        return nullcontext()

    def hand_back(self, array: Any) -> None:
        """Tells the library that an array which it allocated `on_stream` will be used on its current stream too."""

    def storage(self, view: ArrayView) -> tuple[int, int]:
        """The start and the end of all that a kernel may reach from the view's address."""
        start, stop = view.span
        allocation = view.device.allocation_at(start) if isinstance(view.device, CudaDevice) else None
        return (allocation[0], max(allocation[1], stop)) if allocation else (start, stop)

    def moved(self, view: ArrayView, block: Any, offset: int) -> Any:
        """An array like the view's, `offset` bytes into a block of bytes from `empty`, or None if none can be made.

        A block in the host's memory is a NumPy array.
        """
        return None

    def empty(self, like: ArrayView, shape: Shape, element: Scalar) -> Any:
        """An uninitialised row-major array on the device of `like`, and of its kind where that can be made."""
        return Buffer(shape, DTYPES[element], like.device) if like.device else NUMPY.empty(like, shape, element)


# An array object's third word is its address. Every documented way to read that costs over a microsecond.
_THIRD_WORDS = ctypes.cast(16, ctypes.POINTER(ctypes.c_uint64))
_WRITABLE, _ALIGNED, _CONTIGUOUS = 0x400, 0x100, 0x3


def _numpy_span(array: np.ndarray) -> tuple[int, int]:
    start, stop = NUMPY.view(array).span
    return start, stop - start


def _spans_behind(base: Any) -> Iterator[tuple[int, int]]:
    """The memory of each object from which a NumPy array borrows its own."""
    while base is not None:
        if isinstance(base, np.ndarray):
            yield np.lib.array_utils.byte_bounds(base)
        elif adapter := adapter_for(type(base)):
            yield adapter.storage(adapter.view(base))
        else:
            with suppress(TypeError, ValueError, BufferError):  # it is no plain run of bytes
                yield np.lib.array_utils.byte_bounds(np.frombuffer(base, np.uint8))
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)


class _NumPy(Adapter):
    framework = "NumPy"
    probe = (
        "{address} = third_words[id({array}) >> 3]\n"
        "{view} = {array}.flags.num\n"
        f"{{start}}, {{size}} = ({{address}}, {{array}}.nbytes) if {{view}} & {_CONTIGUOUS} else numpy_span({{array}})"
    )
    key = f"{{array}}.dtype, {{view}} & {_WRITABLE | _ALIGNED}"
    names: ClassVar[dict[str, Any]] = {"third_words": _THIRD_WORDS, "numpy_span": _numpy_span}

    def view(self, array: np.ndarray) -> ArrayView:
        element, size, flags = element_of(array.dtype), array.itemsize, array.flags.num
        if not flags & _ALIGNED:
            raise LaunchError(f"its elements do not lie at multiples of {size} bytes. Pass a copy.")
        strides = tuple([stride // size for stride in array.strides])
        address = _THIRD_WORDS[id(array) >> 3]
        return ArrayView(address, element, array.shape, strides, None, bool(flags & _WRITABLE), array, self)

    def layout(self, array: np.ndarray) -> tuple[int, Any]:
        return _THIRD_WORDS[id(array) >> 3], (array.dtype, array.shape, array.strides, array.flags.num)

    def storage(self, view: ArrayView) -> tuple[int, int]:
        spans = [view.span, *_spans_behind(view.owner.base)]
        return min(start for start, _ in spans), max(stop for _, stop in spans)

    def moved(self, view: ArrayView, block: np.ndarray, offset: int) -> np.ndarray:
        return np.ndarray(view.shape, view.owner.dtype, block, offset, view.owner.strides)

    def empty(self, like: ArrayView, shape: Shape, element: Scalar) -> np.ndarray:
        return np.empty(shape, DTYPES[element])


class BufferAdapter(Adapter):
    probe = (
        "{start} = {address} = {array}.address\n"
        "{size} = buffer_span({array}.shape, {array}.strides) * {array}.dtype.itemsize"
    )
    key = "{array}.dtype, {array}.device"

    def view(self, array: Buffer) -> ArrayView:
        device = None if array.device.target.startswith("cpu") else array.device
        return ArrayView(array.address, element_of(array.dtype), array.shape, array.strides, device, True, array, self)

    def layout(self, array: Buffer) -> tuple[int, Any]:
        return array.address, (array.dtype, array.shape, array.strides, array.device)

    def storage(self, view: ArrayView) -> tuple[int, int]:
        return view.owner.allocation

    def moved(self, view: ArrayView, block: Any, offset: int) -> Buffer:
        return moved_buffer(view, block, offset, view.owner.device)

    def empty(self, like: ArrayView, shape: Shape, element: Scalar) -> Buffer:
        return Buffer(shape, DTYPES[element], like.owner.device)


def moved_buffer(view: ArrayView, block: Any, offset: int, device: Device) -> Buffer:
    """`Adapter.moved`, as a buffer of the device that the block is on."""
    room = view_of(block, "block")
    count = (room.shape[0] - offset) // view.element.size
    flat = Buffer.at(room.address + offset, (count,), DTYPES[view.element], device, block)
    return flat.as_strided(view.shape, view.strides)


_spans: dict[tuple[Any, Any], int] = {}


def elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from an array's first to its last, where no stride is negative."""
    count = _spans.get((shape, strides))
    if count is None:
        if len(_spans) >= 1024:
            _spans.clear()
        count = 0 if 0 in shape else 1 + sum((side - 1) * step for side, step in zip(shape, strides, strict=True))
        _spans[shape, strides] = count
    return count


BufferAdapter.names = {"buffer_span": elements_spanned}
NUMPY, _DLPACK = _NumPy(), Adapter()
_adapters: dict[type, Adapter] = {np.ndarray: NUMPY, Buffer: BufferAdapter()}
BY_METHOD: dict[str, Adapter] = {}  # for classes that do not speak DLPack, but have a method of that name


def register_adapter(kind: type, adapter: Adapter) -> None:
    """Makes instances of the class, and of its subclasses, count as arrays."""
    _adapters[kind] = adapter


def adapter_for(kind: type) -> Adapter | None:
    """The adapter for a class of arrays. A framework's is imported when the first of its arrays appears."""
    for base in kind.__mro__:
        if base in _adapters:
            return _adapters[base]
    # TensorFlow's graph tensors and variables do not speak DLPack.
    if hasattr(kind, "__tf_tensor__") or (hasattr(kind, "read_value") and "tensorflow" in sys.modules):
        return _adapters.setdefault(kind, importlib.import_module("tegula.frameworks.tensorflow").ADAPTER)
    if not hasattr(kind, "__dlpack__"):
        return next((adapter for method, adapter in BY_METHOD.items() if hasattr(kind, method)), None)
    adapter = _DLPACK
    for base in kind.__mro__:
        framework = _FRAMEWORKS.get(str(base.__module__).partition(".")[0])
        if framework:
            adapter = importlib.import_module(f"tegula.frameworks.{framework}").ADAPTER
            break
    return _adapters.setdefault(kind, adapter)


def view_of(array: Any, name: str) -> ArrayView:
    """The view of an argument. An error says what is wrong with it, by name."""
    adapter = adapter_for(type(array))
    if adapter is None:
        raise LaunchError(
            f"argument {name!r} is a {type(array).__name__}, not an array. "
            "Pass a NumPy array, a PyTorch tensor, a Buffer or anything that speaks DLPack."
        )
    try:
        return adapter.view(array)
    except (DtypeError, LaunchError) as error:
        raise type(error)(f"argument {name!r}: {error}") from None


def empty(like: ArrayView, shape: Sequence[int], element: Scalar) -> Any:
    """An uninitialised row-major array beside `like`, for a result or a workspace. Observers hear of it."""
    announce(array := like.adapter.empty(like, tuple(shape), element))
    return array


def announce(array: Any) -> None:
    for observer in observers.active():
        observer.allocated(view_of(array, "workspace"))
