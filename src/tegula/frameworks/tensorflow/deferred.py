"""A gradient rule as an op, for a graph that does not know all its sizes. The rule then runs when the graph does."""

from collections.abc import Sequence
from typing import Any

from tegula.ir.dtypes import dtype_named
from tegula.library.planning.calls import COPY, Op, call
from tegula.library.planning.external_buffers import allocated, copied, plan_function
from tegula.library.planning.plans import Plan
from tegula.library.serialization import decode


class _Buffers:
    def ones(self, shape: Sequence[int], like: Any) -> Any:
        array = allocated(shape, like.dtype, like.device)
        array.write(1)
        return array

    def convert(self, array: Any, dtype: str) -> Any:
        return array if array.dtype == dtype_named(dtype) else copied(array, dtype)


def _plan(plan: Plan, text: str, wanted: Sequence[bool], results: int) -> None:
    """The inputs are the call's arrays, its results and their gradients. The results are the wanted gradients."""
    first, second, third = len(wanted), len(wanted) + results, len(plan.inputs)

    def run(*arrays: Any) -> None:
        found = decode(text).backward(_Buffers(), arrays[:first], arrays[first:second], arrays[second:third], wanted)
        for gradient, out in zip(filter(None, found), arrays[third:], strict=True):
            call(COPY, [gradient], (), [out])

    gradients = [plan.result(x.shape, x.element) for x, kept in zip(plan.inputs, wanted, strict=False) if kept]
    plan_function(plan, gradients, run)


def _names(options: tuple[Any, ...]) -> list[str]:
    _, wanted, results = options
    return [f"array {place}" for place in range(len(wanted) + 2 * results + sum(wanted))]


DEFERRED = Op("a gradient with unknown sizes", _plan, _names)
