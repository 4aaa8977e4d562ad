"""Hands an op's call to the adapter of its arrays, or straight to its plan where no framework has a part in it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tegula.frameworks.adapter import FrameworkAdapter
from tegula.frameworks.bench_registry import bench_registry
from tegula.library.calls import run, seconds
from tegula.library.operators import Operator
from tegula.runtime import tracers
from tegula.runtime.arrays import Adapter, adapter_for

# By the class of a call's first array. The route refuses the arrays of any other library.
_routes: dict[type, Callable[..., Sequence[Any]]] = {}


@tracers.unconverted
def call(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any] = ()) -> Sequence[Any]:
    """The op's results, which are `outputs` if those are given."""
    try:
        compiling = (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling()
    except AttributeError:  # a PyTorch so old that its adapter refuses it
        compiling = False
    if compiling:
        from tegula.frameworks.torch.compile import can_trace, traced  # Dynamo can follow only this form of import

        route = traced if can_trace((*inputs, *outputs)) else _call_by_any_array
        return route(op, inputs, options, outputs)
    if tracers.unmarked:
        tracers.mark()
    return _routes.get(type(inputs[0]), _call_by_any_array)(op, inputs, options, outputs)


@tracers.untraced
def _call_by_any_array(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any]) -> Sequence[Any]:
    """For a new class of array, and for those that may go with any library's, such as buffers."""
    adapter = _library_of(*inputs, *outputs)
    route = adapter.call if isinstance(adapter, FrameworkAdapter) else run
    if adapter and adapter is adapter_for(type(inputs[0])):
        _routes[type(inputs[0])] = route
    return route(op, inputs, options, outputs)


def _library_of(*arrays: Any) -> Adapter | None:
    """The adapter of the first array that belongs to a library."""
    adapters = (adapter_for(type(array)) for array in arrays if array is not None)
    return next((adapter for adapter in adapters if adapter and adapter.framework), None)


@tracers.untraced
def time_call(op: Operator, inputs: Sequence[Any], options: Any, result: Any, count: int) -> None:
    """Enters in `bench_registry` the time of the call that gave `result`."""
    adapter = _library_of(*inputs)
    if not isinstance(adapter, FrameworkAdapter):
        bench_registry[result] = 1e9 * seconds(op, inputs, options, count)
    elif not adapter.times_later(result, count):
        bench_registry[result] = 1e9 * seconds(op, inputs, options, count, adapter.tf32(inputs[0]))
