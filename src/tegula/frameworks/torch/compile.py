"""What `torch.compile` sees of an op: one node of its graph, which it later traces down to the operators."""

from collections.abc import Sequence
from typing import Any

import torch

from tegula.frameworks.torch.operators import apply
from tegula.library.planning.calls import OPS, Op, run
from tegula.library.serialization import plain, restored


@torch.compiler.allow_in_graph
def tegula_op(name: str, inputs: list[Any], options: list[Any], outputs: list[Any]) -> list[Any]:
    return apply(OPS[name], inputs, restored(options), outputs)


def traced(op: Op, inputs: Sequence[Any], options: tuple[Any, ...], outputs: Sequence[Any]) -> list[Any]:
    if all(array is None or isinstance(array, torch.Tensor) for array in (*inputs, *outputs)):
        return tegula_op(op.name, list(inputs), plain(options), list(outputs))
    return run(op, inputs, options, outputs, True)  # this ends the graph
