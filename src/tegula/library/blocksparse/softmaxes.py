"""`blocksparse.softmax` and its gradient: the checks, and the choice of how much of a row a program holds."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

import tegula.language as tl
from tegula.errors import ShapeError
from tegula.ir.types import F64
from tegula.library.blocksparse import kernels
from tegula.library.blocksparse.layouts import BoundOp, Layout, check_element, check_sparse, layout_of, table
from tegula.library.costs.problems import Choice
from tegula.library.planning.calls import Op, call
from tegula.library.planning.plans import OptionError, Plan

_TILE = 4096  # elements that a program holds: 32 for each thread of 4 warps


class SoftmaxOptions(NamedTuple):
    layout: Layout
    scale: float = 1.0
    is_causal: bool = False
    config: Any = None


class _Softmax(BoundOp):
    def __call__(self, a: Any, *, scale: float = 1.0, is_causal: bool = False, config: Any = None) -> Any:
        if type(scale) is not float and not isinstance(scale, numbers.Real):
            raise OptionError(f"{SPARSE_SOFTMAX.name}: scale must be a number, not a {type(scale).__name__}")
        layout, own = self.options
        return call(SPARSE_SOFTMAX, (a,), (layout, float(scale), bool(is_causal), own if config is None else config))[0]


def softmax(layout: Any, block: int, device: Any = None, *, config: Any = None) -> _Softmax:
    """Returns `op(a, *, scale=1.0, is_causal=False)`, the softmax of `scale * a` along each row of a sparse array.

    Absent blocks count as minus infinity, and with `is_causal` so does all that is above the diagonal. A row with
    nothing else gives zeros. `device` is ignored, since the op runs wherever its operand is.
    """
    return _Softmax(layout_of(SPARSE_SOFTMAX.name, layout, block), config)


def _ranked(layout: Layout, on_gpu: bool) -> list[Choice]:
    """A chunk that holds most rows whole comes first. One for the longest would make every row cost as much."""
    lengths, block = layout.present().sum(2), layout.block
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
    layout, first = options.layout, plan.inputs[0]
    for operand in plan.inputs:
        check_element(plan, operand)
        check_sparse(plan, operand, layout)
        if operand.shape != first.shape:
            raise ShapeError(f"{plan.op}: {operand} does not fit {first}")
    ranked = _ranked(layout, plan.device.target.startswith("sm_"))
    keywords |= plan.pick(ranked, options.config, ("ROWS", "CHUNK")).keywords
    if layout.block % keywords["ROWS"]:
        raise OptionError(f"{plan.op}: the config's ROWS, {keywords['ROWS']}, must divide the block, {layout.block}")
    arrays = *plan.inputs, plan.result(first.shape, first.element)
    tables = (table(plan, layout, make, False) for make in needs)
    lines = layout.heads * layout.rows if layout.stored else 0
    grid = lines * layout.block // keywords["ROWS"], first.shape[0]
    keywords |= {"BLOCK": layout.block, "SUM": tl.float64 if first.element == F64 else tl.float32}
    plan.launch(kernel, grid, (*arrays, *tables), *(each.strides for each in arrays), options.scale, **keywords)


def _plan_softmax(plan: Plan, *given: Any) -> None:
    options = SoftmaxOptions(*given)
    _launch(plan, kernels.softmax, options, (Layout.lines, Layout.entries), CAUSAL=options.is_causal)


def _plan_gradient(plan: Plan, *given: Any) -> None:
    _launch(plan, kernels.softmax_gradient, SoftmaxOptions(*given), (Layout.lines,))


def _plan_row_sums(plan: Plan, *given: Any) -> None:
    _launch(plan, kernels.row_sums, SoftmaxOptions(*given), (Layout.lines,))


SPARSE_SOFTMAX = Op("blocksparse.softmax", _plan_softmax, lambda _: ("a",))
SOFTMAX_GRADIENT = Op("blocksparse.softmax's gradient", _plan_gradient, lambda _: ("the result", "the gradient"))
ROW_SUMS = Op("blocksparse.softmax's row sums", _plan_row_sums, lambda _: ("a",))  # for second derivatives
