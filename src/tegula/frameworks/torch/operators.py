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
from tegula.frameworks.torch import autograd as torch_autograd
from tegula.frameworks.torch.streams import converted
from tegula.ir.types import SCALARS
from tegula.library.planning.calls import Op, run
from tegula.library.planning.shape_inference import Outline, outline
from tegula.library.serialization import Call, decode, encode

DTYPES = {scalar: getattr(torch, scalar.numpy) for scalar in SCALARS.values()}
ELEMENTS = {dtype: scalar for scalar, dtype in DTYPES.items()}
PLAIN = torch.Tensor.__torch_dispatch__
_SIZE = "<symbolic size>"  # stands in the text for a number that a graph computes as it runs
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_DEVICES = torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA
_LEGACY_LEVELS = 64
_AUTOCAST_TYPES = torch.float32, torch.float16, torch.bfloat16
_AUTOCAST_OPS = {"matmul", "dot", "tiled_matmul", "blocksparse.matmul"}
_AUTOCAST_OPS |= {"conv", "conv_transpose", "conv_bprop", "conv_wgrad"}


def _has_tangent(array: Any) -> bool:
    """Where autograd has no part, as inside a dispatch mode, tangents mean nothing and PyTorch fails if asked."""
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD) or array.is_inference():
        return False
    # The operator takes the older vmap's batches apart before it looks for tangents.
    return not torch._C._functorch.is_legacy_batchedtensor(array) and torch._unpack_dual(array, 0)[1] is not None


def needs_gradient(array: Any) -> bool:
    # Neither a tangent of forward mode nor a wrapper of torch.func need show in requires_grad.
    return bool(
        (array.requires_grad and torch.is_grad_enabled())
        or torch._C._are_functorch_transforms_active()
        or (forward_ad._current_level >= 0 and _has_tangent(array))
    )


def intercepted(array: Any) -> bool:
    """Whether a tracer or a subclass must see every operator that touches the tensor, or it has no values."""
    traced = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    wrapped = type(array).__torch_dispatch__ is not PLAIN or not torch._C._has_storage(array)
    return bool(traced or wrapped or array.is_meta)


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


def _may_have_derivatives(arrays: Sequence[Any]) -> bool:
    """A compiled graph enters forward mode without telling `forward_ad`, and a tracer would record the question."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    for array in arrays:
        if type(array).__torch_dispatch__ is not PLAIN or (array.requires_grad and torch.is_grad_enabled()):
            return True
    return torch._C._is_fwd_grad_enabled() and any(map(_has_tangent, arrays))


def _below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _differentiate(keys: Any, arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> list[Any]:
    """PyTorch's own `register_autograd` would drop tangents, and refuses torch.func."""
    if not _may_have_derivatives(arrays):
        if (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() in _DEVICES:
            return _run(arrays, text, sizes)  # which is all that a second trip through the dispatcher would do
        return _below_autograd(CALL, keys, arrays, text, sizes)
    called = _call_of(text, sizes)
    if any(map(_is_distributed, arrays)):
        return _run_sharded(called, arrays)
    return torch_autograd.record_in_operator(
        called, lambda given: _below_autograd(CALL, keys, given, text, sizes), arrays
    )


def _refuse_derivatives(keys: Any, arrays: Sequence[Any], outputs: Sequence[Any], text: str, sizes: Any) -> None:
    called = _call_of(text, sizes)
    _check(called, called.inputs(arrays), outputs)
    _below_autograd(_CALL_OUT, keys, arrays, outputs, text, sizes)


def _run_autocast(arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> list[Any]:
    arrays = _autocast(decode(text).op, arrays)
    with torch._C._DisableAutocast():
        return CALL(arrays, text, sizes)


def _run_each(count: int, arrays: Sequence[Any], axes: Sequence[int | None], text: str, sizes: Any) -> list[Any]:
    """Runs the op for each index of the mapped axes, and stacks the results."""
    if not count:
        raise LaunchError(f"{decode(text).op.name} cannot be mapped over an axis of size 0")
    slices = [[array] * count if axis is None else array.unbind(axis) for array, axis in zip(arrays, axes, strict=True)]
    results = [CALL(each, text, sizes) for each in zip(*slices, strict=True)]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def _vmap(batch: Any, axes: Sequence[Any], arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> tuple[Any, Any]:
    results = _run_each(batch.batch_size, arrays, axes[0], text, sizes)
    return results, [0] * len(results)


def _legacy_vmap(arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> list[Any]:
    """The older vmap, behind `is_grads_batched` and `vectorize`. Its tensors do not tell their levels."""
    for level in range(_LEGACY_LEVELS):
        stacks = [torch._remove_batch_dim(array, level, 0, 0) for array in arrays]  # empty if it lacks the level
        if count := max(map(len, stacks)):
            break
    axes = [0 if len(stack) else None for stack in stacks]
    arrays = [stack if len(stack) else array for stack, array in zip(stacks, arrays, strict=True)]
    return [torch._add_batch_dim(result, 0, level) for result in _run_each(count, arrays, axes, text, sizes)]


_LIBRARY = torch.library.Library("tegula", "DEF")
_LIBRARY.define("call(Tensor[] arrays, str text, SymInt[] sizes) -> Tensor[]")
_LIBRARY.define("call_out(Tensor[] arrays, Tensor(a!)[] outputs, str text, SymInt[] sizes) -> ()")
CALL = torch.ops.tegula.call.default
_CALL_OUT = torch.ops.tegula.call_out.default
_LIBRARY.impl(CALL, _run, "CompositeExplicitAutograd")
_LIBRARY.impl(CALL, _differentiate, "Autograd", with_keyset=True)
_LIBRARY.impl(CALL, _run_autocast, "AutocastCPU")
_LIBRARY.impl(CALL, _run_autocast, "AutocastCUDA")
_LIBRARY.impl(CALL, _legacy_vmap, "Batched")
_LIBRARY.impl(_CALL_OUT, _run_into, "CompositeExplicitAutograd")
_LIBRARY.impl(_CALL_OUT, _refuse_derivatives, "Autograd", with_keyset=True)
torch.library.register_vmap(CALL, _vmap, lib=_LIBRARY)
torch.library.register_fake(CALL, _empty_results, lib=_LIBRARY)
torch.library.register_fake(_CALL_OUT, lambda *arguments: None, lib=_LIBRARY)


def apply(op: Op, inputs: Sequence[Any], options: tuple[Any, ...], outputs: Sequence[Any] = ()) -> list[Any]:
    """Takes a call through PyTorch's layers in their own order: autocast, torch.func, sharding, tracing, autograd."""
    arrays = [array for array in inputs if array is not None]
    called = Call(op, options, tuple([place for place, array in enumerate(inputs) if array is None]))
    if outputs or not all(isinstance(array, torch.Tensor) for array in arrays):
        _check(called, inputs, outputs)
    if outputs:
        _CALL_OUT(arrays, list(outputs), *_spelled(called, arrays))
        return list(outputs)
    if torch._C._is_any_autocast_enabled():
        arrays = _autocast(op, arrays)
        with torch._C._DisableAutocast():
            return called.run(arrays)
    transformed = torch._C._are_functorch_transforms_active()
    if not transformed and not any(map(intercepted, arrays)):
        return torch_autograd.record(called, called.run, arrays)
    if not transformed and any(map(_is_distributed, arrays)):
        return _run_sharded(called, arrays)
    return CALL(arrays, *_spelled(called, arrays))


def _run_sharded(called: Call, arrays: Sequence[Any]) -> list[Any]:
    from tegula.frameworks.torch.sharding import run_sharded

    return run_sharded(called, arrays)


def _autocast(op: Op, arrays: Sequence[Any]) -> list[Any]:
    def cast(array: Any) -> Any:
        device = array.device.type
        wanted = array.dtype in _AUTOCAST_TYPES and device != "meta" and torch.is_autocast_enabled(device)
        return converted(array, torch.get_autocast_dtype(device)) if wanted else array

    return list(map(cast, arrays) if op.name in _AUTOCAST_OPS else arrays)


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
