"""The handler that XLA calls to run an op: its C interface, read with ctypes, so that nothing needs compiling.

XLA lends its own input and output buffers, and on a GPU the stream on which they are ready.
"""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from tegula.driver.cpu.device import cpu_device
from tegula.driver.cuda.device import cuda_device
from tegula.driver.device import Device
from tegula.driver.streams import BorrowedStream
from tegula.frameworks.serialization import decode
from tegula.ir.dtypes import dtype_named
from tegula.library.external_buffers import ExternalBuffer

_TYPES = {1: "bool", 10: "float16", 11: "float32", 12: "float64", 16: "bfloat16", 19: "float8_e5m2"}
_TYPES |= {20: "float8_e4m3fn"} | {2 + at: f"int{8 << at}" for at in range(4)}
_TYPES |= {6 + at: f"uint{8 << at}" for at in range(4)}
_METADATA = 1
_INVALID_ARGUMENT = 3
# Places in the table of XLA's functions.
_CREATE_ERROR = 0
_GET_STREAM = 4
_GET_DEVICE = 17


def _plain(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _sized(**fields: Any) -> Any:
    """Most of XLA's structures start with their size and a chain of extensions."""
    return _plain(size=c_size_t, extensions=c_void_p, **fields)


_Version = _sized(major=c_int, minor=c_int)
_Api = _sized(version=_Version, internal=c_void_p, functions=CFUNCTYPE(c_void_p, c_void_p) * 18)
_Buffer = _sized(dtype=c_int, data=c_size_t, rank=c_int64, sides=POINTER(c_int64))
_Buffers = _sized(count=c_int64, kinds=c_void_p, items=POINTER(POINTER(_Buffer)))
_Text = _plain(start=c_void_p, length=c_size_t)
_Texts = _sized(count=c_int64, kinds=c_void_p, names=c_void_p, items=POINTER(POINTER(_Text)))
_Frame = _sized(api=POINTER(_Api), context=c_void_p, stage=c_int, inputs=_Buffers, outputs=_Buffers, attributes=_Texts)
_Metadata = _plain(size=c_size_t, version=_Version, traits=c_int)
_Extension = _plain(size=c_size_t, kind=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Question = _sized(context=c_void_p, answer=c_size_t)
_Failure = _sized(message=c_char_p, code=c_int)


def _ask(frame: Any, function: int) -> int:
    question = _Question(ctypes.sizeof(_Question), None, frame.context, 0)
    if frame.api[0].functions[function](ctypes.byref(question)):
        raise RuntimeError("XLA did not say on which GPU and stream to run")
    return question.answer


def _arrays(buffers: Any, device: Device) -> list[ExternalBuffer]:
    each = (pointer[0] for pointer in buffers.items[: buffers.count])
    return [ExternalBuffer.at(x.data, tuple(x.sides[: x.rank]), dtype_named(_TYPES[x.dtype]), device) for x in each]


def _handler(place: Callable[[Any], BorrowedStream]) -> Any:
    @CFUNCTYPE(c_void_p, POINTER(_Frame))
    def handle(pointer: Any) -> int | None:
        frame = pointer[0]
        if frame.extensions and (extension := _Extension.from_address(frame.extensions)).kind == _METADATA:
            # A new minor version only adds to the structures. No trait is claimed: Python cannot be replayed.
            metadata = extension.metadata[0]
            metadata.version = _Version(ctypes.sizeof(_Version), None, 0, frame.api[0].version.minor)
            metadata.traits = 0
            return None
        try:
            text = frame.attributes.items[0][0]
            with place(frame) as stream:
                called = decode(ctypes.string_at(text.start, text.length))
                called.run(_arrays(frame.inputs, stream.device), _arrays(frame.outputs, stream.device))
        except BaseException as error:  # ctypes would print it and go on, leaving the outputs unwritten
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            failure = _Failure(ctypes.sizeof(_Failure), None, message, _INVALID_ARGUMENT)
            return frame.api[0].functions[_CREATE_ERROR](ctypes.byref(failure))
        return None

    return handle


HANDLERS = {
    "cpu": _handler(lambda frame: BorrowedStream(cpu_device(), 0)),
    "CUDA": _handler(lambda frame: BorrowedStream(cuda_device(_ask(frame, _GET_DEVICE)), _ask(frame, _GET_STREAM))),
}
