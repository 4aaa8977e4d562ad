"""Hands an op's call to the adapter of its arrays, or straight to its plan where no framework has a part in it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from tegula.errors import LaunchError
from tegula.frameworks.adapter import FrameworkAdapter
from tegula.frameworks.bench_registry import bench_registry
from tegula.library.calls import run, seconds
from tegula.library.operators import Operator
from tegula.runtime import tracers
from tegula.runtime.arrays import adapter_for

_routes: dict[tuple[type, ...], Callable[..., list[Any]]] = {}  # by the classes of a call's arrays


@tracers.unconverted
def call(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any] = ()) -> list[Any]:
    """The op's results, which are `outputs` if those are given."""
    try:
        compiling = (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling()
    except AttributeError:  # a PyTorch so old that its adapter refuses it
        compiling = False
    if compiling:
        from tegula.frameworks.torch.compile import can_trace, traced  # Dynamo can follow only this form of import

        if can_trace((*inputs, *outputs)):
            return traced(op, inputs, options, outputs)
    if tracers.unmarked:
        tracers.mark()
    return _call_eagerly(op, inputs, options, outputs)


@tracers.untraced
def _call_eagerly(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any]) -> list[Any]:
    classes = tuple(map(type, (*inputs, *outputs)))
    route = _routes.get(classes)
    if route is None:
        adapter = _framework_of(op, op.named(options, inputs, outputs))
        route = _routes[classes] = adapter.call if adapter else run
    return route(op, inputs, options, outputs)


def _framework_of(op: Operator, arrays: dict[str, Any]) -> FrameworkAdapter | None:
    names: dict[str, str] = {}  # of the first array of each library
    found = None
    for name, array in arrays.items():
        adapter = adapter_for(type(array))
        if adapter and adapter.framework:
            names.setdefault(adapter.framework, name)
        if isinstance(adapter, FrameworkAdapter):
            found = adapter
    if len(names) > 1:
        told = ", but ".join(f"{name} is an array of {framework}" for framework, name in names.items())
        raise LaunchError(f"{op.name}: {told}. Convert them to one kind.")
    return found


@tracers.untraced
def time_call(op: Operator, inputs: Sequence[Any], options: Any, result: Any, count: int) -> None:
    """Enters in `bench_registry` the time of the call that gave `result`."""
    adapter = _framework_of(op, op.named(options, inputs))
    if adapter is None:
        bench_registry[result] = 1e9 * seconds(op, inputs, options, count)
    elif not adapter.times_later(result, count):
        bench_registry[result] = 1e9 * seconds(op, inputs, options, count, adapter.tf32(inputs[0]))
