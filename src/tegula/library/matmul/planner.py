"""`matmul` and `dot`: the shape checks, and the plan that turns any operands into one form for the kernel."""

import math
import operator
from typing import Any, NamedTuple

from tegula.errors import DtypeError, ShapeError
from tegula.ir.types import F32, I32
from tegula.library.costs.configurations import ranked
from tegula.library.costs.problems import Problem, storage_of
from tegula.library.matmul import kernels
from tegula.library.planning.arithmetic import Arithmetic, arithmetic_of
from tegula.library.planning.bench_registry import bench_registry
from tegula.library.planning.calls import Op, call, seconds
from tegula.library.planning.copies import (
    WORTH_REPACKING,
    in_parts,
    launch_by_tiles,
    padded,
    plan_copy,
    repacked,
    storable,
)
from tegula.library.planning.operands import Operand, broadcast_shape, merge_axes
from tegula.library.planning.plans import OptionError, Plan
from tegula.runtime.arithmetic import cdiv
from tegula.runtime.arrays import adapter_for
from tegula.runtime.config import Config
from tegula.runtime.tracers import unconverted

ACTIVATIONS = ("relu", "gelu", "silu")
_REUSED = 16  # times that an element must be used for a copy of it to pay
_WORTH_PARTS, _REUSED_FOR_PARTS = 1 << 29, 128


class ProductOptions(NamedTuple):
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    out_dtype: Any = None
    precision: str | None = None
    split_k: int | None = None
    config: Any = None


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    split_k: int | None = None,
    config: Any = None,
) -> Any:
    """activation(a b + bias), with `numpy.matmul`'s shapes and broadcasting, for arrays of any strides.

    The result is of the kind of `a` and on its device. `bias` broadcasts to it, and `activation` is "relu", "gelu" or
    "silu". `precision` is "highest" or "tf32" for float32, and "fast" lets fp8 be summed in the tensor cores alone.
    `split_k` cuts K into that many slices at most, whose sums are added in a fixed order. `config` is None for the cost
    model's choice, "tune", or a `tegula.Config`.
    """
    options = False, False, activation, out_dtype, precision, split_k, config
    return call(MATMUL, (a, b, bias), options, () if out is None else (out,))[0]


@unconverted
def dot(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bench: int = 0,
    *,
    precision: str | None = None,
    config: Any = None,
) -> Any:
    """The product of a and b, each transposed if its flag says so.

    With `bench` above 0 it is also timed that many times, and `tegula.bench_registry[result]` is the median in
    nanoseconds.
    """
    if not hasattr(bench, "__index__") or bench < 0:
        raise OptionError(f"dot: bench must be a number of timed runs, or 0, not {bench!r}")
    options = bool(transpose_a), bool(transpose_b), None, None, precision, None, config
    [result] = call(DOT, (a, b, None), options)
    if bench and not ((adapter := adapter_for(type(result))) and adapter.times_later(result, operator.index(bench))):
        bench_registry[result] = 1e9 * seconds(DOT, (a, b, None), options, operator.index(bench))
    return result


def _plan_product(plan: Plan, *given: Any) -> None:
    options, (a, b, bias) = ProductOptions(*given), plan.inputs
    arithmetic = arithmetic_of(plan, (a, b), options.out_dtype, options.precision, bias)
    _check_finish(plan, bias, options.activation, arithmetic)
    a, b, c, bias = _simplified(*_shaped(plan, a, b, bias, options, arithmetic))
    *batch, m, n = c.shape
    problem = Problem([m], [n], a.shape[-1], math.prod(batch), arithmetic.element, arithmetic.result, arithmetic.tf32)
    problem = problem._replace(narrow=arithmetic.narrow)
    work = problem.batches * m * n * problem.k
    repacks = plan.device.target.startswith("sm_") and work >= WORTH_REPACKING
    if _gains_from_parts(plan, problem, work, options.config):
        left, right, problem = in_parts(plan, a), in_parts(plan, b), problem._replace(in_parts=True)
    else:
        left, right = _readable(plan, a, b, arithmetic) if repacks else (a, b)
    problem = problem._replace(k=left.shape[-1], a=storage_of(left, is_first=True), b=storage_of(right, is_first=False))

    keywords, slices = plan.choose(problem, options.config, _slices(plan, options.split_k))
    steps = cdiv(problem.k, keywords["BLOCK_K"])
    slice_steps = max(cdiv(steps, slices), 1)
    slices = cdiv(steps, slice_steps)  # none is left empty
    keywords = {**keywords, **arithmetic.keywords, "IN_PARTS": problem.in_parts}
    if slices > 1:
        partials = padded(plan, "the partial sums", (slices, *c.shape), arithmetic.sum)
        arrays = left, right, partials, None
        _launch(plan, kernels.product, arrays, (problem.batches, slices), slice_steps, ACTIVATION=None, **keywords)
        add_slices(plan, partials, c, bias, options.activation)
    else:
        staged = repacks and problem.k >= _REUSED and not storable(c)
        into = padded(plan, "the padded result", c.shape, c.element) if staged else c
        keywords["ACTIVATION"] = options.activation
        _launch(plan, kernels.product, (left, right, into, bias), (problem.batches,), None, **keywords)
        if staged:
            plan_copy(plan, into, c)
    if problem.in_parts:
        keywords = ranked(problem._replace(in_parts=False), plan.device, slices=1)[0].keywords
        _launch(plan, kernels.repair, (a, b, c, bias), (problem.batches,), ACTIVATION=options.activation, **keywords)


def _launch(plan: Plan, kernel: Any, arrays: Any, copies: tuple[int, ...], *others: Any, **keywords: Any) -> None:
    """Launches a kernel that takes a, b, c, the bias and their layouts, with a program for each tile of c."""
    m, n = arrays[2].shape[-2:]
    grid = cdiv(m, keywords["BLOCK_M"]) * cdiv(n, keywords["BLOCK_N"]), *copies
    plan.launch(kernel, grid, arrays, *(each and each.layout for each in arrays), *others, **keywords)


def _gains_from_parts(plan: Plan, problem: Problem, work: int, config: Any) -> bool:
    """Whether full float32 goes to Hopper's tensor cores. Each element's uses must pay for cutting it."""
    plain = problem.element == problem.result == F32 and not problem.tf32 and not isinstance(config, Config)
    large = work >= _WORTH_PARTS and min(*problem.ms, *problem.ns, problem.k) >= _REUSED_FOR_PARTS
    return plain and large and plan.device.target == "sm_90a"


def _readable(plan: Plan, a: Operand, b: Operand, arithmetic: Arithmetic) -> tuple[Operand, Operand]:
    """The operands, repacked where a GPU would otherwise read them slowly."""
    # wgmma reads 8-bit and tf32 operands only along K. One tf32 operand may lie across, and goes through registers.
    narrow = arithmetic.element.size == 1
    turn_a = a.by_columns and (narrow or (arithmetic.tf32 and not b.by_columns))
    turn_b = narrow and not b.by_columns
    m, n = a.shape[-2], b.shape[-1]
    if n >= _REUSED and (turn_a or not a.whole_vectors):
        a = repacked(plan, a, by_columns=a.by_columns and not turn_a)
    if m >= _REUSED and (turn_b or not b.whole_vectors):
        b = repacked(plan, b, by_columns=b.by_columns or turn_b)
    return a, b


def _slices(plan: Plan, split_k: Any) -> int | None:
    if split_k is not None and not (hasattr(split_k, "__index__") and operator.index(split_k) >= 1):
        raise OptionError(f"{plan.op}: split_k must be None or a positive integer, not {split_k!r}")
    return split_k and min(operator.index(split_k), I32.limits[1])  # no grid has more


def _check_finish(plan: Plan, bias: Operand | None, activation: Any, arithmetic: Arithmetic) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise OptionError(f"{plan.op}: activation must be None, 'relu', 'gelu' or 'silu', not {activation!r}")
    if arithmetic.result.is_integer:
        integer = arithmetic.result.numpy
        if bias and bias.element.is_float:
            raise DtypeError(f"{plan.op}: a {bias.element.numpy} bias needs a floating out_dtype, not {integer}")
        if activation not in (None, "relu"):
            raise DtypeError(f"{plan.op}: {activation} needs a floating out_dtype, not {integer}")


def _shaped(
    plan: Plan, a: Operand, b: Operand, bias: Operand | None, options: ProductOptions, arithmetic: Arithmetic
) -> tuple[Operand, Operand, Operand, Operand | None]:
    """a, b, the result and the bias, as stacks of matrices with the same batch axes."""
    for operand, transposed in (a, options.transpose_a), (b, options.transpose_b):
        if len(operand.shape) < 1 + transposed:
            raise ShapeError(f"{plan.op}: {operand} needs {'two axes to be transposed' if transposed else 'an axis'}")
    told = f"{a}{', transposed,' * options.transpose_a} by {b}{', transposed' * options.transpose_b}"
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    a = a.transposed() if options.transpose_a else a if has_rows else a.with_axis(-2)
    b = b.transposed() if options.transpose_b else b if has_columns else b.with_axis(-1)
    (m, k), (depth, n), batch = a.shape[-2:], b.shape[-2:], broadcast_shape(a.shape[:-2], b.shape[:-2])
    if k != depth:
        raise ShapeError(f"{plan.op}: cannot multiply {told}. The inner sizes, {k} and {depth}, must match.")
    if batch is None:
        raise ShapeError(f"{plan.op}: cannot multiply {told}. Their batch axes do not broadcast.")
    c = plan.result(batch + (m,) * has_rows + (n,) * has_columns, arithmetic.result)
    if bias and broadcast_shape(bias.shape, c.shape) != c.shape:
        raise ShapeError(f"{plan.op}: {bias} does not broadcast to the result's shape {c.shape}")

    def like_result(operand: Operand) -> Operand:
        operand = operand.broadcast(c.shape)
        operand = operand if has_columns else operand.with_axis(-1)
        return operand if has_rows else operand.with_axis(-2)

    return a.broadcast((*batch, m, k)), b.broadcast((*batch, k, n)), like_result(c), bias and like_result(bias)


def _simplified(
    a: Operand, b: Operand, c: Operand, bias: Operand | None
) -> tuple[Operand, Operand, Operand, Operand | None]:
    """The same product with a row-major result where it can be, and with the fewest batch axes."""
    if c.tidied().by_columns and min(c.shape[-2:]) > 1:
        a, b, c, bias = b.transposed(), a.transposed(), c.transposed(), bias and bias.transposed()
    # M is one more batch axis, along which b is broadcast. So batches that share b become one tall product.
    n, k, stacked = c.shape[-1], a.shape[-1], [a, c, bias or c]
    walks = [(*b.strides[:-2], 0), *(each.strides[:-1] for each in stacked)]
    if c.shape[-2] == 1 and len(c.shape) > 2 and not any(b.strides[:-2]):
        walks = [(*walk[:-1], walk[-2]) for walk in walks]  # a lone row takes the stride that lets it merge
    outer, (b_walk, *walks) = merge_axes(c.shape[:-1], walks)
    b = b.viewed((*outer[:-1], k, n), (*b_walk[:-1], *b.strides[-2:]))
    a, c, added = (
        each.viewed((*outer, each.shape[-1]), (*walk, each.strides[-1]))
        for each, walk in zip(stacked, walks, strict=True)
    )
    if not any(added.strides[:-1]):
        added = added.viewed([n], added.strides[-1:])
    return a.compacted().tidied(), b.compacted().tidied(), c.tidied(), bias and added


def add_slices(plan: Plan, partials: Operand, c: Operand, bias: Operand | None, activation: str | None) -> None:
    # A GPU needs many small programs that each have several loads in flight. A CPU streams long rows.
    tiles = {4: (8, 128), 16: (2, 64), 32: (1, 64), 64: (1, 64)}
    together = next((count for count in tiles if partials.shape[0] <= max(count, 8)), 64)
    together, tile = (together, tiles[together]) if plan.device.target.startswith("sm_") else (1, (16, 256))
    layouts = partials.layout, c.layout, bias and bias.layout
    launch_by_tiles(
        plan, kernels.add_slices, c.shape, tile, (partials, c, bias), *layouts, SLICES=together, ACTIVATION=activation
    )


MATMUL = Op("matmul", _plan_product, lambda _: ("a", "b", "bias", "out"), optional=["bias"])
DOT = Op("dot", _plan_product, MATMUL.names, MATMUL.optional)
