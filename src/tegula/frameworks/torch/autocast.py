"""Casts an op's inputs as autocast casts those of PyTorch's own products, with one copy of a weight for each region."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tegula.driver.streams import ENTERED
from tegula.frameworks.torch.operators import is_intercepting, is_wrapper
from tegula.frameworks.torch.streams import converted
from tegula.library.operators import Operator

_CAST_TYPES = torch.float32, torch.float16, torch.bfloat16
_thread = threading.local()


class _Casts(dict[Any, Any]):
    """Unlike a plain dictionary, it can be referred to weakly."""


def autocast_inputs(op: Operator, inputs: Sequence[Any], options: Any) -> Sequence[Any]:
    if not op.autocasts:
        return inputs
    if not op.keeps_type:
        return list(map(_cast, inputs))
    named = zip(op.input_names(options), inputs, strict=False)
    return [array if name in op.keeps_type else _cast(array) for name, array in named]


def _cast(array: Any) -> Any:
    if not isinstance(array, torch.Tensor) or array.dtype not in _CAST_TYPES:
        return array
    device = "cuda" if array.is_cuda else array.device.type  # which is slower
    if device == "meta" or not torch.is_autocast_enabled(device):
        return array
    dtype = torch.get_autocast_dtype(device)
    if array.dtype is dtype:
        return array
    if not _is_cached(array):
        return converted(array, dtype)
    casts = _casts_of_region()
    key = id(array), dtype, torch.is_grad_enabled()
    contents = array.data_ptr(), array._version
    if key not in casts or casts[key][1] != contents:
        casts[key] = array, contents, array.to(dtype=dtype)  # holding the weight keeps its id from being used again
    return casts[key][2]


def _is_cached(array: Any) -> bool:
    """PyTorch's own test for a weight. A tracer must see each cast, and another stream may not have finished one."""
    if is_intercepting() or ENTERED or torch.is_inference_mode_enabled() or not torch.is_autocast_cache_enabled():
        return False
    is_weight = array.dtype is torch.float32 and array.requires_grad and array.is_leaf
    return is_weight and not (is_wrapper(array) or array._is_view() or array.is_inference())


def _casts_of_region() -> _Casts:
    """They last until PyTorch clears its own cache, which Python can neither read nor hear of.

    So they hang on an empty weight that only that cache keeps alive, once a product of PyTorch's has cast it.
    """
    casts = _thread.casts() if hasattr(_thread, "casts") else None
    if casts is None:
        casts = _Casts()
        _thread.casts = weakref.ref(casts)
        anchor = torch.empty(0, 0, dtype=torch.float32, device="cpu", requires_grad=True)
        anchor.casts = casts
        # Checkpointing counts the saved tensors, so these must not reach the caller's hooks.
        unsaved = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: None)
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16), unsaved:
            torch.mm(anchor, anchor)
    return casts
