"""PyTorch's tensors: their memory, their device, the current stream, and new tensors for results."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from tegula.driver.cuda.device import cuda_device
from tegula.driver.device import Device
from tegula.driver.dlpack import row_major_strides
from tegula.errors import DtypeError, LaunchError
from tegula.frameworks.adapter import FrameworkAdapter
from tegula.frameworks.torch import calls, dispatcher
from tegula.frameworks.torch.exchange import exchange_for
from tegula.frameworks.torch.layers import REPLACEMENTS
from tegula.frameworks.torch.operators import DTYPES, ELEMENTS
from tegula.frameworks.torch.versions import count_write, write_counter
from tegula.ir.types import Scalar, Shape
from tegula.runtime.arrays import ArrayView, Exchange

__all__ = ["convert"]

_guards: Any = torch._C._dynamo.guards
_is_deterministic = torch._C._get_deterministic_algorithms

dispatcher.register()


def _check_storage(tensor: Any) -> None:
    """FSDP and others free or shrink a storage, and keep its views."""
    reach = sum((side - 1) * step for side, step in zip(tensor.shape, tensor.stride(), strict=True))
    end = (tensor.storage_offset() + reach + 1) * tensor.itemsize
    if tensor.numel() and tensor.untyped_storage().nbytes() < end:
        raise LaunchError("it has no memory behind some elements, since its storage was freed or shrunk.")


def convert(model: torch.nn.Module) -> torch.nn.Module:
    """Makes the model's linear and convolution layers run on Tegula's ops, in place, and returns it.

    Only the layers' classes change, so parameters, hooks and the state dict stay. Subclasses of them are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise DtypeError(f"convert takes a torch.nn.Module, not a {type(model).__name__}")
    for layer in model.modules():
        layer.__class__ = REPLACEMENTS.get(type(layer), type(layer))
    return model


class TorchAdapter(FrameworkAdapter):
    framework = "PyTorch"
    is_told_stream = False
    address: Any = staticmethod(torch.Tensor.data_ptr)
    call = staticmethod(calls.call)
    tf32 = staticmethod(calls.tf32_for)

    def view(self, array: Any) -> ArrayView:
        if array.is_neg() or array.is_conj():
            raise LaunchError(
                "it is a lazily negated or conjugated view, whose memory holds other values. "
                "Call resolve_neg() or resolve_conj() on it."
            )
        if array.dtype not in ELEMENTS:
            raise DtypeError(f"kernels have no type for {array.dtype} elements")
        if not (array.is_cpu or array.is_cuda):
            raise LaunchError(f"it is on {array.device}, which is neither a CPU nor an NVIDIA GPU")
        try:
            address = array.data_ptr()
            shape = tuple(array.shape)
            strides = array.stride()
        except RuntimeError:
            raise LaunchError("it has no strided memory of its own. Pass a plain, dense tensor.") from None
        if not address and 0 not in shape:
            raise LaunchError("it has no memory behind it. Pass a plain, dense tensor.")
        _check_storage(array)
        device = cuda_device(array.get_device()) if array.is_cuda else None
        return ArrayView(address, ELEMENTS[array.dtype], shape, strides, device, True, array, self)

    def layout(self, array: Any) -> tuple[int, Any]:
        _check_storage(array)
        address = array.data_ptr()
        return address, (array.dtype, array.shape, array.stride(), array.device, array.is_neg(), not address)

    def exchange(self, array: Any) -> Exchange | None:
        return exchange_for(array)

    def write_notice(self, view: ArrayView, *, in_python: bool) -> Callable[[Any], None]:
        return count_write if in_python else write_counter(view.owner)

    def stream_reader(self, device: Device) -> Callable[[], int]:
        # The public way makes a Stream object, which costs more than the rest of a launch.
        index = getattr(device, "index", 0)
        if hasattr(torch._C, "_cuda_getCurrentRawStream"):
            return partial(torch._C._cuda_getCurrentRawStream, index)
        return lambda: torch.cuda.current_stream(index).cuda_stream

    def on_stream(self, view: ArrayView, stream: int) -> AbstractContextManager[Any]:
        place = view.owner.device
        if place.type != "cuda" or stream == torch.cuda.current_stream(place).cuda_stream:
            return nullcontext()
        if stream in (0, 1):  # both are CUDA's names for the default stream
            return torch.cuda.stream(torch.cuda.default_stream(place))
        cuda_device(place.index).lend_stream(stream)
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, place))

    def hand_back(self, array: Any) -> None:
        # The default stream is ordered with Tegula's anyway, and an event on it would spoil a capture of one of those.
        if array.is_cuda and (current := torch.cuda.current_stream(array.device)).cuda_stream:
            array.record_stream(current)

    def storage(self, view: ArrayView) -> tuple[int, int]:
        storage = view.owner.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    def moved(self, view: ArrayView, block: Any, offset: int) -> Any:
        whole = block if isinstance(block, torch.Tensor) else torch.from_dlpack(block)
        moved = torch.empty(0, dtype=view.owner.dtype, device=whole.device)
        return moved.set_(whole.untyped_storage(), offset // view.element.size, view.shape, view.strides)

    def empty(self, like: ArrayView, shape: Shape, element: Scalar) -> Any:
        return torch.empty(shape, dtype=DTYPES[element], device=like.owner.device)

    def allocator(self, like: ArrayView, shape: Shape, element: Scalar) -> Callable[[], Any]:
        strides = row_major_strides(tuple(max(side, 1) for side in shape))  # as PyTorch's own empty tensors have
        return self.strided_allocator(like, shape, element, strides)

    def strided_allocator(self, like: ArrayView, shape: Shape, element: Scalar, strides: Shape) -> Callable[[], Any]:
        """Inductor's allocators go past the dispatcher, which takes longer than they do.

        They know only the current GPU, and do not fill the memory as PyTorch's deterministic mode does.
        """
        layout = tuple(map(int, shape)), tuple(map(int, strides)), DTYPES[element]
        usual = partial(self.empty(like, (0,), element).new_empty_strided, shape, strides)
        place = like.owner.device
        if place.type == "cpu":
            return lambda: usual() if _is_deterministic() else _guards._empty_strided_cpu(*layout)
        index = place.index
        current = torch._C._cuda_getDevice
        return lambda: usual() if _is_deterministic() or current() != index else _guards._empty_strided_cuda(*layout)


ADAPTER = TorchAdapter()
