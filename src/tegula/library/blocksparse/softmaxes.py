"""`blocksparse.softmax` and its gradient: the checks, and the choice of how much of a row a program holds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tegula.language as tl
from tegula.errors import ShapeError
from tegula.ir.types import F64
from tegula.library.blocksparse import kernels
from tegula.library.blocksparse.sparsity import Sparsity, check_divides_block, check_element, check_sparse, table
from tegula.library.costs.problems import Choice
from tegula.library.planning.operands import Operand, Result
from tegula.library.planning.plans import Plan, check_config

_TILE = 4096  # elements that a program holds: 32 for each thread of 4 warps


class SoftmaxOptions(NamedTuple):
    sparsity: Sparsity
    scale: float = 1.0
    is_causal: bool = False
    config: Any = None


def infer_rows(inputs: Sequence[Operand], outputs: Sequence[Operand], options: SoftmaxOptions) -> list[Result]:
    first = inputs[0]
    for operand in inputs:
        check_element(operand)
        check_sparse(operand, options.sparsity)
        if operand.shape != first.shape:
            raise ShapeError(f"{operand} does not fit {first}")
    check_config(options.config, ("ROWS", "CHUNK"))
    check_divides_block(options.config, "ROWS", options.sparsity)
    return [Result(first.shape, first.element)]


def _ranked(sparsity: Sparsity, on_gpu: bool) -> list[Choice]:
    """A chunk that holds most rows whole comes first. One for the longest would make every row cost as much."""
    block = sparsity.block
    lengths = sparsity.present().sum(2)
    usual = int(np.quantile(lengths[lengths > 0], 0.75, method="higher")) if lengths.any() else 1
    fitting = min(1 << (usual - 1).bit_length(), _TILE // block)
    chunks = dict.fromkeys([fitting, max(fitting // 2, 1), min(fitting * 2, _TILE // block), 1])
    ranked = []
    for chunk in chunks if on_gpu else sorted(chunks):
        rows = min(_TILE // (chunk * block), block)
        warps = {"num_warps": math.ceil(4 * rows * chunk * block / _TILE)} if on_gpu else {}
        ranked.append(Choice({"ROWS": rows, "CHUNK": chunk} | warps))
    return ranked


def _launch(plan: Plan, kernel: Any, options: SoftmaxOptions, needs: tuple[Any, ...], **keywords: Any) -> None:
    sparsity = options.sparsity
    first = plan.inputs[0]
    keywords |= plan.pick(_ranked(sparsity, plan.on_gpu), options.config).keywords
    keywords |= {"BLOCK": sparsity.block, "SUM": tl.float64 if first.element == F64 else tl.float32}
    arrays = *plan.inputs, *plan.results
    tables = [table(plan, sparsity, make, False) for make in needs]
    lines = sparsity.heads * sparsity.rows if sparsity.stored else 0
    grid = lines * sparsity.block // keywords["ROWS"], first.shape[0]
    plan.launch(kernel, grid, (*arrays, *tables), *(each.strides for each in arrays), options.scale, **keywords)


def plan_softmax(plan: Plan, options: SoftmaxOptions) -> None:
    _launch(plan, kernels.softmax, options, (Sparsity.lines, Sparsity.entries), CAUSAL=options.is_causal)


def plan_slope(plan: Plan, options: SoftmaxOptions) -> None:
    _launch(plan, kernels.softmax_gradient, options, (Sparsity.lines,))


def plan_row_sums(plan: Plan, options: SoftmaxOptions) -> None:
    _launch(plan, kernels.row_sums, options, (Sparsity.lines,))
