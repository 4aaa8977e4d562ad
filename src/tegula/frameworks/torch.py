"""PyTorch's tensors: their memory, their device, the current stream, and new tensors for results."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad

from tegula.driver.cuda import cuda_device
from tegula.driver.device import Device
from tegula.errors import DtypeError, LaunchError
from tegula.ir.types import SCALARS, Scalar, Shape
from tegula.runtime.arrays import Adapter, ArrayView, elements_spanned

DTYPES = {scalar: getattr(torch, scalar.numpy) for scalar in SCALARS.values()}
ELEMENTS = {dtype: scalar for scalar, dtype in DTYPES.items()}


class TorchAdapter(Adapter):
    probe = (
        "{start} = {address} = {array}.data_ptr()\n"
        "{size} = {array}.nbytes if {array}.is_contiguous() else "
        "torch_span({array}.shape, {array}.stride()) * {array}.itemsize"
    )
    key = "{array}.dtype, {array}.get_device(), {array}.is_neg()"
    names: ClassVar[dict[str, Any]] = {"torch_span": elements_spanned}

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
            address, shape, strides = array.data_ptr(), tuple(array.shape), array.stride()
        except RuntimeError:
            raise LaunchError("it has no strided memory of its own. Pass a plain, dense tensor.") from None
        if not address and 0 not in shape:
            raise LaunchError("it has no memory behind it. Pass a plain, dense tensor.")
        device = cuda_device(array.get_device()) if array.is_cuda else None
        return ArrayView(address, ELEMENTS[array.dtype], shape, strides, device, True, array, self)

    def layout(self, array: Any) -> tuple[int, Any]:
        dtype, address = array.dtype, array.data_ptr()  # a wrapper of torch.func has no address, and raises
        tracked = (array.requires_grad or forward_ad._current_level >= 0) and self.autodiff(array)
        tf32 = dtype is torch.float32 and array.is_cuda and (self.permits_tf32(array), self.convolves_in_tf32(array))
        return address, (dtype, array.shape, array.stride(), array.device, array.is_neg(), not address, tf32, tracked)

    def permits_tf32(self, array: Any) -> bool:
        return array.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def convolves_in_tf32(self, array: Any) -> bool:
        return array.is_cuda and torch.backends.cudnn.conv.fp32_precision == "tf32"

    def permuted(self, array: Any, order: Shape) -> Any:
        return array.permute(order).detach()  # autograd would forbid changing a view in place

    def autodiff(self, array: Any) -> Callable[..., Any] | None:
        # Neither a tangent of forward mode nor a wrapper of torch.func need show in requires_grad.
        if (
            (array.requires_grad and torch.is_grad_enabled())
            or (forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None)
            or torch._C._are_functorch_transforms_active()
        ):
            from tegula.frameworks.torch_autograd import apply

            return apply
        return None

    def overwritten(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)  # so that autograd refuses a value that it saved earlier

    def stream_reader(self, device: Device) -> Callable[[], int]:
        # The public way makes a Stream object, which costs more than the rest of a launch.
        index = getattr(device, "index", 0)
        if hasattr(torch._C, "_cuda_getCurrentRawStream"):
            return partial(torch._C._cuda_getCurrentRawStream, index)
        return lambda: torch.cuda.current_stream(index).cuda_stream

    def empty(self, like: ArrayView, shape: Shape, element: Scalar) -> Any:
        return torch.empty(shape, dtype=DTYPES[element], device=like.owner.device)


ADAPTER = TorchAdapter()
