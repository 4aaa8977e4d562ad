"""What the operators do at each layer of PyTorch's dispatcher: vmap, autocast, autograd, fake tensors and devices."""

from collections.abc import Sequence
from typing import Any

import torch

from tegula.errors import LaunchError
from tegula.frameworks.torch import autograd, calls, operators
from tegula.frameworks.torch.autocast import autocast_inputs
from tegula.frameworks.torch.operators import CALL, CALL_OUT, DTYPES, LIBRARY, PLAIN, from_arguments, type_of

_DEVICES = torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA
_LEGACY_LEVELS = 64


def _run(arrays: Sequence[Any], text: str, sizes: Sequence[int], outputs: Sequence[Any] = ()) -> list[Any]:
    called = from_arguments(text, sizes)
    return calls.run_plan(called.op, called.inputs(arrays), called.options, outputs)


def _run_into(arrays: Sequence[Any], outputs: Sequence[Any], text: str, sizes: Sequence[int]) -> None:
    _run(arrays, text, sizes, outputs)


def _empty_results(arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> list[Any]:
    called = from_arguments(text, sizes)
    first = arrays[0]
    for name, array in called.named(arrays).items():
        if array is not None and array.device != first.device:
            raise LaunchError(f"{called.op.name}: {name} is on {array.device}, not {first.device}. Use one device.")
    results = called.results([type_of(array) for array in arrays])
    return [first.new_empty_strided(each.shape, each.strides, dtype=DTYPES[each.element]) for each in results]


def _may_have_derivatives(arrays: Sequence[Any]) -> bool:
    """A compiled graph enters forward mode without telling `forward_ad`, and a tracer would record the question."""
    if operators.dispatch_modes() or operators.is_transforming():
        return True
    for array in arrays:
        if type(array).__torch_dispatch__ is not PLAIN or (array.requires_grad and torch.is_grad_enabled()):
            return True
    return torch._C._is_fwd_grad_enabled() and any(map(operators.has_tangent, arrays))


def _below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def _differentiate(keys: Any, arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> list[Any]:
    """PyTorch's own `register_autograd` would drop tangents, and refuses torch.func."""
    if not _may_have_derivatives(arrays):
        if (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() in _DEVICES:
            return _run(arrays, text, sizes)  # which is all that a second trip through the dispatcher would do
        return _below_autograd(CALL, keys, arrays, text, sizes)
    called = from_arguments(text, sizes)
    if any(map(operators.is_distributed, arrays)):
        return calls.call_sharded(called, arrays)
    results = _below_autograd(CALL, keys, arrays, text, sizes)
    return autograd.record_in_operator((calls.FRAMEWORK, called.op, called.options), results, *called.inputs(arrays))


def _refuse_derivatives(keys: Any, arrays: Sequence[Any], outputs: Sequence[Any], text: str, sizes: Any) -> None:
    called = from_arguments(text, sizes)
    calls.check_tracked(called.op, called.inputs(arrays), called.options, outputs)
    _below_autograd(CALL_OUT, keys, arrays, outputs, text, sizes)


def _run_autocast(arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> list[Any]:
    called = from_arguments(text, sizes)
    inputs = autocast_inputs(called.op, called.inputs(arrays), called.options)
    with torch._C._DisableAutocast():
        return CALL(called.present(inputs, len(arrays)), text, sizes)


def _run_mapped(count: int, arrays: Sequence[Any], axes: Sequence[int | None], text: str, sizes: Any) -> list[Any]:
    """The op's results for each index of the mapped axes, stacked."""
    called = from_arguments(text, sizes)
    stacks = [array[None] if axis is None else array.movedim(axis, 0) for array, axis in zip(arrays, axes, strict=True)]
    if called.op.batched:
        types = [type_of(stack)._replace(shape=tuple(stack.shape[1:]), strides=None) for stack in stacks]
        return called.batched(calls.FRAMEWORK, stacks, types)
    if not count:
        raise LaunchError(f"{called.op.name} cannot be mapped over an axis of size 0")
    slices = [[array] * count if axis is None else array.unbind(axis) for array, axis in zip(arrays, axes, strict=True)]
    results = [CALL(each, text, sizes) for each in zip(*slices, strict=True)]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def _vmap(batch: Any, axes: Sequence[Any], arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> tuple[Any, Any]:
    results = _run_mapped(batch.batch_size, arrays, axes[0], text, sizes)
    return results, [0] * len(results)


def _legacy_vmap(arrays: Sequence[Any], text: str, sizes: Sequence[Any]) -> list[Any]:
    """The older vmap, behind `is_grads_batched` and `vectorize`. Its tensors do not tell their levels."""
    for level in range(_LEGACY_LEVELS):
        stacks = [torch._remove_batch_dim(array, level, 0, 0) for array in arrays]  # empty if it lacks the level
        if count := max(map(len, stacks)):
            break
    axes = [0 if len(stack) else None for stack in stacks]
    arrays = [stack if len(stack) else array for stack, array in zip(stacks, arrays, strict=True)]
    return [torch._add_batch_dim(result, 0, level) for result in _run_mapped(count, arrays, axes, text, sizes)]


def register() -> None:
    LIBRARY.impl(CALL, _run, "CompositeExplicitAutograd")
    LIBRARY.impl(CALL, _differentiate, "Autograd", with_keyset=True)
    LIBRARY.impl(CALL, _run_autocast, "AutocastCPU")
    LIBRARY.impl(CALL, _run_autocast, "AutocastCUDA")
    LIBRARY.impl(CALL, _legacy_vmap, "Batched")
    LIBRARY.impl(CALL_OUT, _run_into, "CompositeExplicitAutograd")
    LIBRARY.impl(CALL_OUT, _refuse_derivatives, "Autograd", with_keyset=True)
    torch.library.register_vmap(CALL, _vmap, lib=LIBRARY)
    torch.library.register_fake(CALL, _empty_results, lib=LIBRARY)
    torch.library.register_fake(CALL_OUT, lambda *arguments: None, lib=LIBRARY)
