"""Counts a kernel's write in the tensor's version, so that autograd refuses a value that it saved earlier."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from tegula.driver.native import Record, Word, builtin, int32, new_reference, python, state_of
from tegula.errors import DeviceError
from tegula.frameworks.torch.exchange import CDATA, c_functions, exchange_for

_forward_mode = torch._C._is_fwd_grad_enabled
_inferring = torch.is_inference_mode_enabled
_running_node = torch._C._current_autograd_node
# In torch::autograd
_SYMBOLS = {
    "graph_task": "_ZN5torch8autograd25get_current_graph_task_idEv",
    "version_counter": "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE",
    "bump_version": "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
}


class _Autograd(Record):
    graph_task: Word
    version_counter: Word
    bump_version: Word


def count_write(tensor: Any) -> None:
    """Does nothing inside an `autograd.Function`, where packages overwrite inputs and saved tensors on purpose."""
    # Forward mode is off in a Function's `forward`, and otherwise only for inference.
    if (_forward_mode() or _inferring()) and not isinstance(_running_node(), BackwardCFunction):
        with suppress(RuntimeError):  # a tensor that was made for inference has no version, even with new `data`
            torch._C._increment_version((tensor,))


def _count_usual_write(self: Word, arguments: Word, count: Word) -> Word:
    """`count_write` as a native function, outside autograd and inference. Python would add a fifth to a launch."""
    autograd: _Autograd = state_of(self)
    forward_mode = python.PyObject_CallNoArgs(id(_forward_mode))
    python.Py_DecRef(forward_mode)
    if forward_mode != id(True) or int32(autograd.graph_task()) >= 0:
        return forward_mode and python.PyObject_CallOneArg(id(count_write), arguments[0])
    tensor = arguments[0] + CDATA
    if autograd.version_counter(tensor)[0]:  # bumping one that is absent would throw
        autograd.bump_version(tensor)
    return new_reference(id(None))


def write_counter(tensor: Any) -> Callable[[Any], None]:
    """The quickest form of `count_write` for tensors of this one's class."""
    return _native_counter() if exchange_for(tensor) else count_write


@cache
def _native_counter() -> Callable[[Any], None]:
    if functions := c_functions(_SYMBOLS):
        with suppress(DeviceError):  # a processor without a back end can still run the interpreter
            return builtin(_count_usual_write, _Autograd(**functions))
    return count_write
