"""Objects that stand in for tensors. Triton takes anything with `data_ptr()` and a PyTorch `dtype` as a pointer.

Tegula must also know how far an array reaches and where it is, so it asks for `shape`, `stride()` and `device` too.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tegula.driver.cuda.device import cuda_device
from tegula.driver.device import Device
from tegula.errors import DtypeError, LaunchError
from tegula.language import target_info
from tegula.runtime.arrays import DTYPES, Adapter, ArrayView
from tegula.runtime.stand_ins import element_for


def reinterpret(tensor: Any, dtype: Any) -> Any:
    """A NumPy or PyTorch array's memory as another type, which the language, NumPy or PyTorch may name."""
    element = element_for(dtype)
    tensor = tensor.base if isinstance(tensor, TensorWrapper) else tensor
    if isinstance(tensor, np.ndarray):
        return tensor.view(DTYPES[element])
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        raise DtypeError(f"reinterpret takes a NumPy or PyTorch array, not a {type(tensor).__name__}")
    return tensor.view(getattr(torch, element.numpy))


class TensorWrapper:
    """A PyTorch tensor that kernels take as elements of another type of the same size."""

    def __init__(self, base: Any, dtype: Any) -> None:
        if element_for(dtype).size != base.element_size():
            raise DtypeError(f"cannot take {base.dtype} elements as {dtype}, which has another size")
        self.base = base
        self.dtype = dtype

    def __getattr__(self, name: str) -> Any:
        if name in ("data", "device", "element_size", "shape", "stride"):
            return getattr(self.base, name)
        if name in ("clone", "cpu", "new_empty", "to"):
            return lambda *arguments: TensorWrapper(getattr(self.base, name)(*arguments), self.dtype)
        raise AttributeError(f"a TensorWrapper has no {name!r}. Its tensor is `base`.")

    def data_ptr(self) -> int:
        return int(self.base.data_ptr())

    def copy_(self, other: "TensorWrapper") -> None:
        self.base.copy_(other.base)


class WrapperAdapter(Adapter):
    def view(self, array: Any) -> ArrayView:
        if missing := [name for name in ("dtype", "shape", "stride", "device") if not hasattr(array, name)]:
            raise LaunchError(f"it has data_ptr(), but lacks {', '.join(missing)}. Pass a tensor.")
        element = element_for(array.dtype)
        if array.device.type not in ("cpu", "cuda"):
            raise LaunchError(f"it is on {array.device}, which is neither a CPU nor an NVIDIA GPU")
        is_on_gpu = array.device.type == "cuda" and not target_info.posing_as
        device = cuda_device(array.device.index or 0) if is_on_gpu else None
        shape = tuple(array.shape)
        strides = tuple(array.stride())
        return ArrayView(array.data_ptr(), element, shape, strides, device, True, array, self)

    def stream_reader(self, device: Device) -> Callable[[], int]:
        from tegula.frameworks.torch import ADAPTER

        return ADAPTER.stream_reader(device)

    def on_stream(self, view: ArrayView, stream: int) -> AbstractContextManager[Any]:
        from tegula.frameworks.torch import ADAPTER

        return ADAPTER.on_stream(view, stream)
