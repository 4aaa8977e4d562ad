"""Puts what PyTorch computes for an op, such as autocast's casts, in the stream that `with Stream():` selects."""

from collections.abc import Callable
from typing import Any

import torch

from tegula.driver.streams import ENTERED, current_stream
from tegula.errors import TegulaError
from tegula.library.planning.workspaces import result_in
from tegula.runtime.arrays import view_of


def in_selected_stream(like: Any, compute: Callable[[], Any]) -> Any:
    """The tensor that `compute` makes on the device of `like`, for a launch to read."""
    if not ENTERED or type(like).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return compute()
    try:
        view = view_of(like, "array")
    except TegulaError:  # it stands for a tensor in a transform or a graph, or the op will refuse it
        return compute()
    stream = current_stream(view.device) if view.device else None
    return compute() if stream is None else result_in(stream, view, compute)


def converted(array: Any, dtype: torch.dtype) -> Any:
    return array if array.dtype is dtype else in_selected_stream(array, lambda: array.to(dtype))
