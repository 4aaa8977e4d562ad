"""Counts a kernel's write in the tensor's version, so that autograd refuses a value that it saved earlier."""

from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

_forward_mode = torch._C._is_fwd_grad_enabled
_inferring = torch.is_inference_mode_enabled
_increment_version = torch._C._increment_version
_running_node = torch._C._current_autograd_node


def count_write(tensor: Any) -> None:
    """Does nothing inside an `autograd.Function`, where packages overwrite inputs and saved tensors on purpose."""
    # Forward mode is off in a Function's `forward`, and otherwise only for inference.
    if (_forward_mode() or _inferring()) and not isinstance(_running_node(), BackwardCFunction):
        try:  # noqa: SIM105  `suppress` would add a tenth to a launch
            _increment_version((tensor,))
        except RuntimeError:  # a tensor that was made for inference has no version, even with new `data`
            pass
