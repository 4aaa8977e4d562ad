"""A gradient rule as an op, for a graph that does not know all its sizes. The rule then runs when the graph does."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from tegula.frameworks.serialization import decode
from tegula.ir.dtypes import dtype_named
from tegula.library.calls import COPY, run
from tegula.library.external_buffers import ExternalBuffer, copied, plan_function
from tegula.library.operators import OPERATORS, Operator
from tegula.library.planning.operands import Result
from tegula.library.planning.plans import Plan


class DeferredOptions(NamedTuple):
    """The inputs are the call's arrays, its results and their gradients. The results are the wanted gradients."""

    text: str  # of the call
    wanted: tuple[bool, ...]
    results: int


class _BufferFramework:
    def call(self, name: str, inputs: Sequence[Any], options: Any) -> list[Any]:
        return run(OPERATORS[name], inputs, options)

    def full(self, shape: Sequence[int], value: int, like: Any) -> Any:
        array = ExternalBuffer(shape, like.dtype, like.device)
        array.write(value)
        return array

    def is_deterministic(self) -> bool:
        return True

    def convert(self, array: Any, dtype: str) -> Any:
        return array if array.dtype == dtype_named(dtype) else copied(array, dtype)


def _plan(plan: Plan, options: DeferredOptions) -> None:
    first_result = len(options.wanted)
    first_gradient = first_result + options.results
    first_output = len(plan.inputs)

    def differentiate(*arrays: Any) -> None:
        results, gradients = arrays[first_result:first_gradient], arrays[first_gradient:first_output]
        found = decode(options.text).backward(
            _BufferFramework(), arrays[:first_result], results, gradients, options.wanted
        )
        for gradient, out in zip(compress(found, options.wanted), arrays[first_output:], strict=True):
            run(COPY, [gradient], (), [out])

    plan_function(plan, differentiate)


DEFERRED = Operator(
    "a gradient with unknown sizes",
    lambda options: [f"array {place}" for place in range(len(options.wanted) + 2 * options.results)],
    DeferredOptions,
    infer=lambda inputs, outputs, options: [Result(x.shape, x.element) for x in compress(inputs, options.wanted)],
    planner=_plan,
    outputs=lambda options: [f"gradient {place}" for place in range(sum(options.wanted))],
)
