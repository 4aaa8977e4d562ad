"""One view of any library's array, and the adapters that provide it."""

import ctypes
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tegula.driver import dlpack
from tegula.driver.buffers import Buffer
from tegula.driver.cuda.device import CudaDevice, cuda_device, devices_in_use
from tegula.driver.device import Device
from tegula.driver.native import Record, Word
from tegula.errors import DtypeError, LaunchError, TegulaError
from tegula.ir.dtypes import dtype_named, name_of
from tegula.ir.types import SCALARS, Scalar, Shape
from tegula.runtime import handover, observers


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


class _Lent(NamedTuple):
    """The owner of what was read through DLPack."""

    array: Any
    capsule: Any


def element_of(dtype: np.dtype) -> Scalar:
    if element := BY_NUMPY_NAME.get(name_of(dtype)):
        return element
    if not dtype.isnative:
        raise DtypeError("its bytes are not in this machine's order. Convert it with astype(dtype.newbyteorder('=')).")
    raise DtypeError(f"kernels have no type for {dtype} elements")


class Exchange(Record):
    """How native code reads a tensor. The last three are C functions that take the address of its handle."""

    dltensor: Word  # DLPack's `dltensor_from_py_object_no_sync`
    handle: Word  # where an object holds that, in bytes
    is_negated: Word
    storage_bytes: Word  # these two also take the address of their result
    storage_offset: Word  # in elements


class Adapter:
    """How to reach one library's arrays. This base serves whatever speaks DLPack."""

    framework = ""  # an op refuses arrays of two that have names

    is_told_stream = True  # whether `view` must run inside a `Handover`

    def view(self, array: Any) -> ArrayView:
        kind, index = array.__dlpack_device__()
        if kind not in (dlpack.CPU, dlpack.CUDA_HOST, dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise LaunchError(f"it is on a device of DLPack type {int(kind)}, which is neither a CPU nor an NVIDIA GPU")
        device = cuda_device(index) if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED) else None
        if device:
            tensor = handover.borrow(array, device, has_private_streams=bool(self.framework))
        else:
            tensor = dlpack.read_array(array)
        element = element_of(tensor.dtype)
        writable = not tensor.read_only
        owner = _Lent(array, tensor.owner)
        return ArrayView(tensor.address, element, tensor.shape, tensor.strides, device, writable, owner, self)

    def layout(self, array: Any) -> tuple[int, Any]:
        """The address, and a key for all else that an op's plan depends on. Ops call it every time, so it is quick."""
        view = self.view(array)
        return view.address, (view.element.name, view.shape, view.strides, view.device, view.writable)

    def address(self, array: Any) -> int:
        return self.layout(array)[0]

    def exchange(self, array: Any) -> Exchange | None:
        """How native code reads arrays of this one's class, if it can. The result must live for ever."""
        return None

    def allocator(self, like: ArrayView, shape: Shape, element: Scalar) -> Callable[[], Any]:
        """`empty` with its arguments bound, for a plan to call on every run."""
        return partial(self.empty, like, shape, element)

    def strided_allocator(self, like: ArrayView, shape: Shape, element: Scalar, strides: Shape) -> Callable[[], Any]:
        """The same for an array with no gaps, whose axes lie in another order."""
        order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
        allocate = self.allocator(like, tuple(shape[axis] for axis in order), element)
        inverse = tuple(map(order.index, range(len(order))))
        return lambda: allocate().transpose(*inverse)

    def write_notice(self, view: ArrayView, *, in_python: bool) -> Callable[[Any], None] | None:
        """What tells the library of a write into such an array, if it must know. `in_python` loads no native code."""
        return None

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
        array = view.owner.array if isinstance(view.owner, _Lent) else view.owner
        if hasattr(array, "base"):  # CuPy names what a view was taken from, as NumPy does
            return _around((start, stop), *_spans_behind(array.base))
        if self.framework:  # JAX and TensorFlow have no views, and keep all their arrays in one allocation
            return start, stop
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


# In NumPy's C API, an array's third word is its address. Every way to ask for it from Python costs a microsecond.
_THIRD_WORDS = ctypes.cast(16, ctypes.POINTER(ctypes.c_uint64))
_CONTIGUOUS = 0x3  # among NumPy's flags, in either order
_ALIGNED = 0x100
_WRITABLE = 0x400


def _numpy_bounds(array: np.ndarray) -> tuple[int, int]:
    if array.flags.num & _CONTIGUOUS:
        address = _THIRD_WORDS[id(array) >> 3]
        return address, address + array.nbytes
    return np.lib.array_utils.byte_bounds(array)


def _around(*spans: tuple[int, int]) -> tuple[int, int]:
    return min(start for start, _ in spans), max(stop for _, stop in spans)


def _spans_behind(base: Any) -> Iterator[tuple[int, int]]:
    """The memory of each object from which an array borrows its own."""
    while base is not None:
        if adapter := adapter_for(type(base)):
            with suppress(TegulaError):  # kernels have no type for its elements
                yield numpy_storage(base) if adapter is NUMPY else adapter.storage(adapter.view(base))
            return
        with suppress(TypeError, ValueError, BufferError):  # it is no plain run of bytes
            yield _numpy_bounds(np.frombuffer(base, np.uint8))
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)


_borrowed_storages: dict[int, tuple[int, int]] = {}  # by the identity of a live array, since each takes long to find


def numpy_storage(array: np.ndarray) -> tuple[int, int]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    if array.base is None:
        return _numpy_bounds(array)
    if id(array) not in _borrowed_storages:
        _borrowed_storages[id(array)] = _around(_numpy_bounds(array), *_spans_behind(array.base))
        weakref.finalize(array, _borrowed_storages.pop, id(array), None)
    return _borrowed_storages[id(array)]


class _NumPy(Adapter):
    framework = "NumPy"
    is_told_stream = False

    def view(self, array: np.ndarray) -> ArrayView:
        element = element_of(array.dtype)
        size = array.itemsize
        flags = array.flags.num
        if not flags & _ALIGNED:
            raise LaunchError(f"its elements do not lie at multiples of {size} bytes. Pass a copy.")
        strides = tuple([stride // size for stride in array.strides])
        address = _THIRD_WORDS[id(array) >> 3]
        return ArrayView(address, element, array.shape, strides, None, bool(flags & _WRITABLE), array, self)

    def layout(self, array: np.ndarray) -> tuple[int, Any]:
        return _THIRD_WORDS[id(array) >> 3], (array.dtype, array.shape, array.strides, array.flags.num)

    def storage(self, view: ArrayView) -> tuple[int, int]:
        return numpy_storage(view.owner)

    def moved(self, view: ArrayView, block: np.ndarray, offset: int) -> np.ndarray:
        return np.ndarray(view.shape, view.owner.dtype, block, offset, view.owner.strides)

    def empty(self, like: ArrayView, shape: Shape, element: Scalar) -> np.ndarray:
        return np.empty(shape, DTYPES[element])


class BufferAdapter(Adapter):
    is_told_stream = False

    def view(self, array: Buffer) -> ArrayView:
        device = None if array.device.target.startswith("cpu") else array.device
        return ArrayView(array.address, element_of(array.dtype), array.shape, array.strides, device, True, array, self)

    def layout(self, array: Buffer) -> tuple[int, Any]:
        return array.address, (array.dtype, array.shape, array.strides, array.device)

    def storage(self, view: ArrayView) -> tuple[int, int]:
        return view.owner.allocation

    def moved(self, view: ArrayView, block: Any, offset: int) -> Buffer:
        room = view_of(block, "block")
        count = (room.shape[0] - offset) // view.element.size
        flat = Buffer.at(room.address + offset, (count,), DTYPES[view.element], view.owner.device, block)
        return flat.as_strided(view.shape, view.strides)

    def empty(self, like: ArrayView, shape: Shape, element: Scalar) -> Buffer:
        return Buffer(shape, DTYPES[element], like.owner.device)


NUMPY = _NumPy()
_DLPACK = Adapter()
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


def view_at(address: int) -> ArrayView | None:
    """An empty view, if the address is on a GPU that PyTorch or Tegula is using."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gpus = [cuda_device(torch.cuda.current_device())]
        adapter = adapter_for(torch.Tensor)
    else:
        gpus = devices_in_use()
        adapter = _DLPACK
    gpu = next((each for each in gpus if each.allocation_at(address)), None)
    return ArrayView(address, SCALARS["u8"], (0,), (1,), gpu, True, None, adapter) if gpu and adapter else None


def empty(like: ArrayView, shape: Sequence[int], element: Scalar) -> Any:
    """An uninitialised row-major array beside `like`, for a result or a workspace. Observers hear of it."""
    array = like.adapter.empty(like, tuple(shape), element)
    announce(array)
    return array


def announce(array: Any) -> None:
    for observer in observers.active():
        observer.allocated(view_of(array, "workspace"))
