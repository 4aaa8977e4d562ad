"""What `torch.compile` sees of an op: one node of its graph, which it later traces down to the operators."""

from collections.abc import Sequence
from typing import Any

import torch

from tegula.frameworks.serialization import plain, restored
from tegula.frameworks.torch.calls import call
from tegula.library.operators import OPERATORS, Operator


@torch.compiler.allow_in_graph
def tegula_op(name: str, inputs: list[Any], options: list[Any], outputs: list[Any]) -> list[Any]:
    op = OPERATORS[name]
    return list(call(op, inputs, op.options(*restored(options)), outputs, in_graph=True))


def can_trace(arrays: Sequence[Any]) -> bool:
    """A call with other arrays ends the graph."""
    return all(array is None or isinstance(array, torch.Tensor) for array in arrays)


def traced(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any] = ()) -> list[Any]:
    return tegula_op(op.name, list(inputs), plain(options), list(outputs))
