"""The way of an op's call on tensors: through autocast, then to the operator, to autograd or straight to its plan.

A plain eager call goes past the operator, since PyTorch's dispatcher costs more than the launch.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tegula.errors import LaunchError
from tegula.frameworks.graphs import Call
from tegula.frameworks.torch import autograd, operators
from tegula.frameworks.torch.autocast import autocast_inputs
from tegula.frameworks.torch.operators import is_distributed, is_intercepting, is_transforming, is_wrapper
from tegula.library.calls import check_one_library, run, run_again
from tegula.library.operators import Operator
from tegula.library.planning.plans import FULL_FLOAT32, Tf32
from tegula.runtime import tracers

_is_autocasting = torch._C._is_any_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled
_any_requires_grad = torch._C._any_requires_grad
_precision = torch._C._get_fp32_precision_getter
_increment_version = torch._C._increment_version
_FLOAT32 = torch.float32


@tracers.untraced
def call(
    op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any] = (), in_graph: bool = False,
    weight: Any = None,
) -> Sequence[Any]:  # fmt: skip
    """`weight` is the float32 tensor of which the second input is autocast's copy."""
    if not outputs and _is_autocasting():
        cast = autocast_inputs(op, inputs, options)
        is_narrowed = op.autocasts and cast[1] is not inputs[1] and inputs[1].dtype is _FLOAT32
        with torch._C._DisableAutocast():
            return call(op, cast, options, (), in_graph, inputs[1] if is_narrowed else None)
    if in_graph or is_intercepting():  # a compiled graph enters forward mode without telling `forward_ad`
        return _call_operator(op, inputs, options, outputs)

    arrays = (*inputs, *outputs)
    needs_gradient = _is_grad_enabled() and _any_requires_grad(*arrays)
    if needs_gradient and outputs:
        check_tracked(op, inputs, options, outputs)
    results = run_again(op, arrays, len(inputs), options, tf32_for(inputs[0]))
    if results is None:  # a plan would have shown that the arrays have memory, and so are no wrappers
        if any(is_wrapper(array) for array in arrays if isinstance(array, Tensor)):
            return _call_operator(op, inputs, options, outputs)
        if needs_gradient:
            check_tracked(op, inputs, options, outputs)
        results = run_plan(op, inputs, options, outputs)
    elif outputs:
        _increment_version(outputs)  # all are tensors, since `run_again` takes only the arrays of one library
    if not needs_gradient:
        return results
    if weight is None:
        return autograd.record((FRAMEWORK, op, options), results, *inputs)
    return autograd.record_past_cast((FRAMEWORK, op, options), (results, inputs[1]), inputs[0], weight, *inputs[2:])


def _call_operator(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any]) -> list[Any]:
    check_tracked(op, inputs, options, outputs)
    called = Call.of(op, inputs, options)
    tensors = [array for array in inputs if array is not None]
    if outputs:
        operators.CALL_OUT(tensors, list(outputs), *operators.to_arguments(called))
        return list(outputs)
    if not is_transforming() and any(map(is_distributed, tensors)):
        return call_sharded(called, tensors)
    return operators.CALL(tensors, *operators.to_arguments(called))


FRAMEWORK = autograd.TorchFramework(call)


def tf32_for(array: Any) -> Tf32:
    if getattr(array, "dtype", None) is not _FLOAT32 or not array.is_cuda:
        return FULL_FLOAT32
    return _tf32_at(_precision("cuda", "matmul"), _precision("cuda", "conv"))


@cache  # making a named tuple takes longer than reading both switches
def _tf32_at(products: str, convolutions: str) -> Tf32:
    return Tf32(products == "tf32", convolutions == "tf32")


def run_plan(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any]) -> list[Any]:
    """The call below all of PyTorch's layers."""
    results = run(op, inputs, options, outputs, tf32_for(inputs[0]))
    # Autograd then refuses a value that it saved earlier.
    _increment_version([out for out in outputs if isinstance(out, Tensor)])
    return results


def call_sharded(called: Call, tensors: Sequence[Any]) -> list[Any]:
    from tegula.frameworks.torch.sharding import run_sharded  # here, since torch.distributed is slow to import

    return run_sharded(FRAMEWORK, called, tensors)


def check_tracked(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any]) -> None:
    """Refuses what PyTorch could not follow."""
    arrays = op.named(options, inputs, outputs)
    check_one_library(op, arrays)
    for name, array in arrays.items():
        told = f"{op.name}: {name}"
        if not isinstance(array, Tensor):
            raise LaunchError(f"{told} is a {type(array).__name__}, but PyTorch is tracking the call. Pass tensors.")
        if outputs and _has_derivative(array):
            raise LaunchError(
                f"{told} needs a gradient, which cannot pass through `out`. Leave `out` out, or turn gradients off."
            )
        if outputs and is_distributed(array):
            raise LaunchError(f"{told} is a DTensor, which cannot be used with `out`. Leave `out` out.")


def _has_derivative(tensor: Any) -> bool:
    # Neither a tangent of forward mode nor a wrapper of torch.func need show in requires_grad.
    is_dual = forward_ad._current_level >= 0 and operators.has_tangent(tensor)
    return is_dual or is_transforming() or (tensor.requires_grad and torch.is_grad_enabled())
