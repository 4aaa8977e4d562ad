"""DLPack in both directions: reads any library's capsule, and makes one for memory of our own."""

import ctypes
import math
import struct
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tegula.errors import DtypeError, LaunchError
from tegula.ir.dtypes import dtype_named, name_of

CPU = 1
CUDA = 2
CUDA_HOST = 3
CUDA_MANAGED = 13
NO_WAIT = -1  # in place of a stream

# By DLPack's type code and width in bits.
_NAMES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
    (10, 8): "float8_e4m3fn",
    (11, 8): "float8_e4m3fnuz",
    (12, 8): "float8_e5m2",
    (13, 8): "float8_e5m2fnuz",
}
CODES = {name: code for code, name in _NAMES.items()}

# A DLTensor: data, device type and index, rank, type code, bits, lanes, shape, strides, byte offset.
_TENSOR = struct.Struct("=QiiiBBHQQQ")
# What precedes it in a versioned capsule: major and minor version, context, deleter, flags.
_HEADER = struct.Struct("=IIQQQ")
_READ_ONLY = 1
_COPIED = 2
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"

# Prototypes of our own, since those of ctypes.pythonapi are shared with every other library in the process.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedTuple):
    address: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device_type: int
    device_index: int
    read_only: bool  # also for a copy, where a store would be lost
    owner: Any  # the memory is valid while this is alive


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _locate(capsule: Any) -> tuple[int, int]:
    """The address of the capsule's DLTensor, and its flags."""
    if _is_capsule(capsule, b"dltensor"):
        return _contents(capsule, b"dltensor"), 0
    if not _is_capsule(capsule, b"dltensor_versioned"):
        raise LaunchError(f"expected a DLPack capsule that has not been consumed, got {type(capsule).__name__}")
    start = _contents(capsule, b"dltensor_versioned")
    major, minor, _, _, flags = _HEADER.unpack(ctypes.string_at(start, _HEADER.size))
    if major != 1:
        raise LaunchError(f"the array uses DLPack {major}.{minor}, and Tegula reads version 1")
    return start + _HEADER.size, flags


def _integers(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"={count}q", ctypes.string_at(address, 8 * count)) if count else ()


def read_capsule(capsule: Any) -> Tensor:
    """Borrows the capsule without consuming it, so its own destructor releases the array."""
    start, flags = _locate(capsule)
    fields = _TENSOR.unpack(ctypes.string_at(start, _TENSOR.size))
    data, device_type, device_index, rank, code, bits, lanes, sides, steps, offset = fields
    name = _NAMES.get((code, bits))
    if name is None or lanes != 1:
        raise DtypeError(f"kernels have no type for this array's elements (DLPack code {code}, {lanes} x {bits} bits)")
    shape = _integers(sides, rank)
    strides = _integers(steps, rank) if steps else row_major_strides(shape)
    read_only = bool(flags & (_READ_ONLY | _COPIED))
    return Tensor(data + offset, dtype_named(name), shape, strides, device_type, device_index, read_only, capsule)


def read_array(array: Any, stream: int | None = None) -> Tensor:
    """Reads anything with `__dlpack__`. For an array on a GPU, `stream` is made to wait for the work that fills it."""
    # In DLPack, CUDA's default stream is 1.
    options = {} if stream is None else {"stream": stream or 1}
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            capsule = array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError) as error:
        raise LaunchError(f"the {type(array).__name__} cannot be shared through DLPack: {error}") from None
    return read_capsule(capsule)


def shown_to_numpy(
    address: int, size: int, shape: tuple[int, ...], strides: tuple[int, ...], read_only: bool, owner: Any = None
) -> np.ndarray:
    """Memory as unsigned integers of `size` bytes. Making the array reads nothing, so any address will do."""
    layout = {"typestr": np.dtype(f"u{size}").str, "shape": shape, "strides": tuple(each * size for each in strides)}
    interface = {"version": 3, "data": (address, read_only), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def make_capsule(tensor: Tensor, *, versioned: bool) -> Any:
    """A capsule that keeps `tensor.owner` alive.

    NumPy makes it and we correct the device and the type. That gives it a native deleter, which a consumer may call
    from any thread and while the interpreter shuts down; a ctypes callback would crash there.
    """
    size = tensor.dtype.itemsize
    lent: Any = shown_to_numpy(tensor.address, size, tensor.shape, tensor.strides, tensor.read_only, tensor.owner)
    versioned = versioned and _NUMPY_HAS_VERSIONS  # a consumer must accept the older kind of capsule too
    capsule = lent.__dlpack__(max_version=(1, 0)) if versioned else lent.__dlpack__()
    start, _ = _locate(capsule)
    fields = list(_TENSOR.unpack(ctypes.string_at(start, _TENSOR.size)))
    fields[1:3] = tensor.device_type, tensor.device_index
    fields[4:6] = CODES[name_of(tensor.dtype)]
    ctypes.memmove(start, _TENSOR.pack(*fields), _TENSOR.size)
    return capsule
