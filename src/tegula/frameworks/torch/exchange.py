"""The C functions through which a warm launch reads a tensor. Its Python methods would cost more than the launch."""

import ctypes
import inspect
from functools import cache, lru_cache
from typing import Any

import torch

from tegula.runtime.arrays import Exchange

_SYMBOLS = {
    "is_negated": "_ZN2at6native6is_negERKNS_6TensorE",  # at::native::is_neg, which DLPack does not tell
    "storage_bytes": "aoti_torch_get_storage_size",  # these two belong to PyTorch's stable ABI
    "storage_offset": "aoti_torch_get_storage_offset",
}
_ASKED = ("__torch_function__", "__torch_dispatch__", "data_ptr", "dtype", "shape", "stride", "untyped_storage")
CDATA = object.__basicsize__  # THPVariable's first field, from which every C++ extension takes its at::Tensor
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ExchangeApi(ctypes.Structure):
    """The start of a DLPackExchangeAPI."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("others", ctypes.c_void_p * 4),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


def c_functions(symbols: dict[str, str]) -> dict[str, Any] | None:
    """The addresses of functions in PyTorch's libraries, if it has them all."""
    library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, symbol) for symbol in symbols.values()):
        return None
    return {name: ctypes.cast(library[symbol], ctypes.c_void_p).value for name, symbol in symbols.items()}


@lru_cache(maxsize=64)
def _is_plain(kind: Any) -> bool:
    return any(_overrides(kind) == _overrides(plain) for plain in (torch.Tensor, torch.nn.Parameter))


def _overrides(kind: type) -> list[Any]:
    return [inspect.getattr_static(kind, name) for name in _ASKED]


def exchange_for(tensor: torch.Tensor) -> Exchange | None:
    """None for a PyTorch that differs in any way, and for a subclass that may answer otherwise than its memory."""
    kind: Any = type(tensor)
    if not _is_plain(kind):
        return None
    return _exchange() if ctypes.c_size_t.from_address(id(tensor) + CDATA).value == tensor._cdata else None


@cache
def _exchange() -> Exchange | None:
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    functions = c_functions(_SYMBOLS)
    if capsule is None or functions is None:
        return None
    api = _ExchangeApi.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    if api.version[0] != 1 or not api.dltensor_from_py_object_no_sync:
        return None
    return Exchange(dltensor=api.dltensor_from_py_object_no_sync, handle=CDATA, **functions)
