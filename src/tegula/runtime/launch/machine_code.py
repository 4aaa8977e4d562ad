"""Makes Python builtins of native functions. Their code is kept in the disk cache, and is loaded without LLVM."""

import ctypes
import mmap
import platform
import struct
import sys
from collections.abc import Callable
from functools import cache as once
from typing import Any, TypeVar

from tegula import cache
from tegula.backends.artifact import Artifact
from tegula.driver.native import Native, Translation
from tegula.errors import DeviceError

T = TypeVar("T")
_FASTCALL_WITH_KEYWORDS = 0x82
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def builtin(function: Native, *state: Any) -> Callable[..., Any] | None:
    """The function with its state bound, or None where this system cannot run native functions."""
    if not (loaded := _load(function)):
        return None
    method, table = loaded
    return _new_builtin(("PyCFunction_NewEx", ctypes.pythonapi))(method, (table, *state), None)


def quickened(function: Callable[..., T]) -> Callable[..., T]:
    """The native form of a launcher or another function, if it has one."""
    return (hasattr(function, "native") and builtin(*function.native())) or function


@once
def _load(function: Native) -> tuple[Any, bytes] | None:
    """A PyMethodDef, and the function's table."""
    if sys.platform != "linux" or object.__basicsize__ != 16:  # objects are larger where Python has no GIL
        return None
    try:
        translation = Translation(function)
        memory = _executable(_instructions(_object_file(translation.text)))
    except (AttributeError, DeviceError, ImportError, OSError):  # another C API, no LLVM, or no source to read
        return None
    name = ctypes.create_string_buffer(function.__name__.encode())
    method = (ctypes.c_uint64 * 4)(ctypes.addressof(name), ctypes.addressof(memory), _FASTCALL_WITH_KEYWORDS, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((translation, memory, name, method)))  # builtins may outlive modules
    return method, struct.pack(f"{len(translation.table)}q", *translation.table)


def _object_file(text: str) -> bytes:
    path = cache.path_of("artifact", "launcher", f"{platform.machine()} {text}")
    if not (artifact := cache.read(path, Artifact)):
        from tegula.backends.cpu.machine import MACHINES, runs_here
        from tegula.backends.cpu.native import object_code

        plainest = next((each for each in MACHINES if not each.flags and runs_here(each)), None)
        if not plainest:
            raise DeviceError("the processor is unknown")
        cache.write(path, artifact := Artifact("cpu", "entry", object_code(text, plainest), ()))
    return artifact.code


def _instructions(elf: bytes) -> bytes:
    """The section .text, which must be complete as it is."""
    start, _, count, names = struct.unpack_from("<Q10x3H", elf, 40)
    headers = [struct.unpack_from("<I20x2Q", elf, start + 64 * index) for index in range(count)]
    sections = {elf[headers[names][1] + name :].partition(b"\0")[0]: elf[at : at + size] for name, at, size in headers}
    if b".rela.text" in sections:
        raise DeviceError("the code needs a linker")
    return sections[b".text"]


def _executable(code: bytes) -> ctypes.c_char:
    """The first byte of a copy that can be run."""
    pages = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
    pages.write(code)
    first = ctypes.c_char.from_buffer(pages)
    if ctypes.CDLL(None).mprotect(ctypes.byref(first), ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise DeviceError("memory may not be executable")
    return first
