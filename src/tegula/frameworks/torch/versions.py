"""Counts a kernel's write in the tensor's version, so that autograd refuses a value that it saved earlier."""

import ctypes
import struct
from contextlib import suppress
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from tegula.driver.native import CONTENTS, Word, int32, new_reference, python

_forward_mode = torch._C._is_fwd_grad_enabled
_inferring = torch.is_inference_mode_enabled
_running_node = torch._C._current_autograd_node

# torch::autograd's get_current_graph_task_id(), impl::version_counter(tensor) and impl::bump_version(tensor)
_SYMBOLS = (
    "_ZN5torch8autograd25get_current_graph_task_idEv",
    "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
)
_GRAPH_TASK, _COUNTER, _BUMP = range(3)


def c_functions(*symbols: str) -> list[int] | None:
    """The addresses of functions in PyTorch's libraries, if it has them all."""
    library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, symbol) for symbol in symbols):
        return None
    return [ctypes.cast(library[symbol], ctypes.c_void_p).value or 0 for symbol in symbols]


def count_write(tensor: Any) -> None:
    """Does nothing inside an `autograd.Function`, where packages overwrite inputs and saved tensors on purpose."""
    # Forward mode is off in a Function's `forward`, and otherwise only for inference.
    if (_forward_mode() or _inferring()) and not isinstance(_running_node(), BackwardCFunction):
        with suppress(RuntimeError):  # a tensor that was made for inference has no version, even with new `data`
            torch._C._increment_version((tensor,))


def count_usual_write(state: Word, arguments: Word, count: Word, names: Word) -> Word:
    """`count_write` as a native function, outside autograd and inference. Python would add a third to a launch."""
    functions = state[0] + CONTENTS
    forward_mode = python.PyObject_CallNoArgs(id(_forward_mode))
    python.Py_DecRef(forward_mode)
    if forward_mode != id(True) or int32(functions[_GRAPH_TASK]()) >= 0:
        return forward_mode and python.PyObject_CallOneArg(id(count_write), arguments[0])
    tensor = arguments[0] + 16  # the object's third word is the C++ tensor
    if functions[_COUNTER](tensor)[0]:
        functions[_BUMP](tensor)
    return new_reference(id(None))


if _addresses := c_functions(*_SYMBOLS):
    vars(count_write)["native"] = lambda: (count_usual_write, struct.pack("3Q", *_addresses))
