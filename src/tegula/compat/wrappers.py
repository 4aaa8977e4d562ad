"""Objects that stand in for tensors. Triton takes anything with `data_ptr()` and a PyTorch `dtype` as a pointer.

Tegula must also know how far an array reaches and where it is, so it asks for `shape`, `stride()` and `device` too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tegula.driver.cuda import cuda_device
from tegula.driver.device import Device
from tegula.errors import DtypeError, LaunchError
from tegula.runtime.arrays import Adapter, ArrayView


class WrapperAdapter(Adapter):
    def view(self, array: Any) -> ArrayView:
        if missing := [name for name in ("dtype", "shape", "stride", "device") if not hasattr(array, name)]:
            raise LaunchError(f"it has data_ptr(), but lacks {', '.join(missing)}. Pass a tensor.")
        from tegula.frameworks.torch import ELEMENTS

        if array.dtype not in ELEMENTS:
            raise DtypeError(f"kernels have no type for {array.dtype} elements")
        if array.device.type not in ("cpu", "cuda"):
            raise LaunchError(f"it is on {array.device}, which is neither a CPU nor an NVIDIA GPU")
        device = cuda_device(array.device.index or 0) if array.device.type == "cuda" else None
        shape, strides = tuple(array.shape), tuple(array.stride())
        return ArrayView(array.data_ptr(), ELEMENTS[array.dtype], shape, strides, device, True, array, self)

    def stream_reader(self, device: Device) -> Callable[[], int]:
        from tegula.frameworks.torch import ADAPTER

        return ADAPTER.stream_reader(device)

    def on_stream(self, view: ArrayView, stream: int) -> AbstractContextManager[Any]:
        from tegula.frameworks.torch import ADAPTER

        return ADAPTER.on_stream(view, stream)
