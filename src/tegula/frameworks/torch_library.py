"""Every op as a PyTorch operator, and the way that a call takes when PyTorch has a part in it.

There are two operators, `tegula::call` and `tegula::call_out`. Each takes the arrays and the text that spells the call,
so a new op needs nothing here. A plain eager call goes past them, since the dispatcher costs more than the launch.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tegula.errors import DtypeError, LaunchError
from tegula.frameworks import torch_autograd
from tegula.ir.types import SCALARS
from tegula.ops.calls import Op, run
from tegula.ops.outlines import Outline, outline
from tegula.ops.portable import Call, decode, encode

DTYPES = {scalar: getattr(torch, scalar.numpy) for scalar in SCALARS.values()}
ELEMENTS = {dtype: scalar for scalar, dtype in DTYPES.items()}
PLAIN = torch.Tensor.__torch_dispatch__
_SIZE = "<symbolic size>"  # stands in the text for a number that a graph computes as it runs
_AUTOCAST_TYPES = torch.float32, torch.float16, torch.bfloat16
_AUTOCAST_OPS = {"matmul", "dot", "tiled_matmul", "blocksparse.matmul"}
_AUTOCAST_OPS |= {"conv", "conv_transpose", "conv_bprop", "conv_wgrad"}


def needs_gradient(array: Any) -> bool:
    # Neither a tangent of forward mode nor a wrapper of torch.func need show in requires_grad.
    return bool(
        (array.requires_grad and torch.is_grad_enabled())
        or (forward_ad._current_level >= 0 and forward_ad.unpack_dual(array).tangent is not None)
        or torch._C._are_functorch_transforms_active()
    )


def intercepted(array: Any) -> bool:
    """Whether a tracer or a subclass must see every operator that touches the tensor, or it has no values."""
    traced = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    return bool(traced or array.is_meta or type(array).__torch_dispatch__ is not PLAIN)


def _is_distributed(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _mapped(change: Any, value: Any) -> Any:
    nested = type(value) in (tuple, torch.Size)  # a Layout stays whole
    return tuple(_mapped(change, each) for each in value) if nested else change(value)


def _spelled(called: Call, arrays: Sequence[Any]) -> tuple[str, list[Any]]:
    """The operators' last two arguments."""
    sizes: list[Any] = []

    def hoisted(option: Any) -> Any:
        if not isinstance(option, torch.SymInt):
            return float(option) if isinstance(option, torch.SymFloat) else option  # which the graph then guards
        sizes.append(option)
        return _SIZE

    return encode(called.op, called.inputs(arrays), _mapped(hoisted, tuple(called.options))), sizes


def _call_of(text: str, sizes: Sequence[Any]) -> Call:
    called, left = decode(text), iter(sizes)
    if not sizes:
        return called
    return called._replace(options=_mapped(lambda option: next(left) if option == _SIZE else option, called.options))


def _run(arrays: Sequence[Any], text: str, sizes: Sequence[int], outputs: Sequence[Any] = ()) -> list[Any]:
    called = _call_of(text, sizes)
    return run(called.op, called.inputs(arrays), called.options, outputs, False)


def _run_into(arrays: Sequence[Any], outputs: Sequence[Any], text: str, sizes: Sequence[int]) -> None:
    _run(arrays, text, sizes, outputs)


def outline_of(array: Any) -> Outline:
    if array.dtype not in ELEMENTS:
        raise DtypeError(f"kernels have no type for {array.dtype} elements")
    return Outline(tuple(array.shape), ELEMENTS[array.dtype], array.stride())


def _empty_results(arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> list[Any]:
    called, first = _call_of(text, sizes), arrays[0]
    for name, array in zip(called.op.names(called.options), called.inputs(arrays), strict=False):
        if array is not None and array.device != first.device:
            raise LaunchError(f"{called.op.name}: {name} is on {array.device}, not {first.device}. Use one device.")
    results = outline(called, [outline_of(array) for array in arrays])
    return [first.new_empty_strided(each.shape, each.strides, dtype=DTYPES[each.element]) for each in results]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:  # PyTorch passes these by name
    arrays, text, sizes = inputs
    torch_autograd.save(ctx, _call_of(text, sizes), arrays, output)


def _backward(context: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    wanted, _, sizes = context.needs_input_grad
    return torch_autograd.backward(context, gradients, wanted), None, [] if sizes == [] else None


torch.library.define("tegula::call", "(Tensor[] arrays, str text, SymInt[] sizes) -> Tensor[]")
torch.library.define("tegula::call_out", "(Tensor[] arrays, Tensor(a!)[] outputs, str text, SymInt[] sizes) -> ()")
torch.library.impl("tegula::call", "default", _run)
torch.library.impl("tegula::call_out", "default", _run_into)
torch.library.register_fake("tegula::call", _empty_results)
torch.library.register_fake("tegula::call_out", lambda *arguments: None)
torch.library.register_autograd("tegula::call", _backward, setup_context=_save)


def apply(op: Op, inputs: Sequence[Any], options: tuple[Any, ...], outputs: Sequence[Any] = ()) -> list[Any]:
    """Takes a call through PyTorch's layers in their own order: autocast, torch.func, sharding, tracing, autograd."""
    arrays = [array for array in inputs if array is not None]
    called = Call(op, options, tuple([place for place, array in enumerate(inputs) if array is None]))
    if outputs or not all(isinstance(array, torch.Tensor) for array in arrays):
        _check(called, inputs, outputs)
    if outputs:
        torch.ops.tegula.call_out(arrays, list(outputs), *_spelled(called, arrays))
        return list(outputs)
    if torch._C._is_any_autocast_enabled():
        arrays = [_autocast(array) for array in arrays] if op.name in _AUTOCAST_OPS else arrays
        with torch._C._DisableAutocast():
            return called.run(arrays)
    if torch._C._are_functorch_transforms_active():
        return list(torch_autograd.TransformedOp.apply(lambda: called, *arrays))
    if not any(map(intercepted, arrays)):
        return list(torch_autograd.TegulaOp.apply(lambda: called, *arrays))
    if any(map(_is_distributed, arrays)):
        from tegula.frameworks.torch_sharding import run_sharded

        return run_sharded(called, arrays)
    return torch.ops.tegula.call(arrays, *_spelled(called, arrays))


def _autocast(array: Any) -> Any:
    device = array.device.type
    cast = array.dtype in _AUTOCAST_TYPES and device != "meta" and torch.is_autocast_enabled(device)
    return array.to(torch.get_autocast_dtype(device)) if cast else array


def _check(called: Call, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    for name, array in zip(called.op.names(called.options), (*inputs, *outputs), strict=False):
        told = f"{called.op.name}: {name}"
        if array is None and name in called.op.optional:
            continue
        if not isinstance(array, torch.Tensor):
            raise LaunchError(f"{told} is a {type(array).__name__}, but PyTorch is tracking the call. Pass tensors.")
        if outputs and needs_gradient(array):
            raise LaunchError(
                f"{told} needs a gradient, which cannot pass through `out`. Leave `out` out, or turn gradients off."
            )
        if outputs and _is_distributed(array):
            raise LaunchError(f"{told} is a DTensor, which cannot be used with `out`. Leave `out` out.")
