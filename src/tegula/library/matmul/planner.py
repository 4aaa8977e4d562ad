"""Plans `matmul`: turns any operands into one form for the kernel, with copies and slices of K where those pay."""

import math
import operator
from typing import Any

from tegula.ir.types import F32, I32
from tegula.library.costs import shares
from tegula.library.costs.configurations import ranked
from tegula.library.costs.problems import Choice, Problem, storage_of
from tegula.library.matmul import kernels
from tegula.library.matmul.repacking import repacked_where_it_pays
from tegula.library.matmul.shapes import ProductOptions, as_stacks
from tegula.library.parts.planner import in_parts
from tegula.library.planning.arithmetic import Arithmetic, arithmetic_of
from tegula.library.planning.copies import is_storable, launch_by_tiles, padded, pointer_layout, staged
from tegula.library.planning.operands import Operand, merge_axes
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv
from tegula.runtime.config import Config

# From both of these, larger tiles save more than a copy of a result with odd rows costs.
_LONG_K = 3072
_WORTH_STAGING = 1 << 33
# The multiply-adds that parts must save for each element that is cut, and for the further launches.
_REUSED_FOR_PARTS = 90
_WORTH_PARTS = 1 << 27
_STREAMED_BYTES = 4 << 20  # of an operand, from which its place in L2 matters
_MOST_READERS = 2  # tiles, which are neighbours and so read it at about the same time
_MOST_REPAIRED = 64 * 64  # elements of a tile, since a single one holds up the whole op


def plan_product(plan: Plan, options: ProductOptions) -> None:
    plan_stacks(plan, arithmetic_of(plan, options.precision), aligned(plan, options), options)


def plan_stacks(plan: Plan, arithmetic: Arithmetic, arrays: tuple[Any, Any, Any, Any], options: ProductOptions) -> None:
    """`arrays` are a, b, the result and any bias, as stacks of matrices with the same batch axes."""
    a, b, c, bias = _simplified(*arrays, plan.on_gpu)
    *batch, m, n = c.shape
    problem = Problem([m], [n], a.shape[-1], math.prod(batch), arithmetic.element, arithmetic.result, arithmetic.tf32)
    problem = problem._replace(narrow=arithmetic.narrow)
    if gains_from_parts(plan, problem, options.config):
        left, rows = in_parts(plan, a)
        right, columns = in_parts(plan, b.transposed())
        problem = problem._replace(in_parts=True)
        _plan_sums(plan, arithmetic, problem, (left, right.transposed(), c, bias, (rows, columns)), options)
        _plan_repair(plan, problem, (a, b, c, bias), options.activation)
        return
    a, b = repacked_where_it_pays(plan, problem, a, b, arithmetic)
    _plan_sums(plan, arithmetic, problem, (a, b, c, bias, None), options)


def _plan_sums(plan: Plan, arithmetic: Arithmetic, problem: Problem, arrays: Any, options: ProductOptions) -> None:
    """The product's own kernel, on a and b as it reads them, and whatever brings its sums into the result."""
    a, b, c, bias, lines = arrays
    stages = plan.on_gpu and problem.k >= _LONG_K and problem.work >= _WORTH_STAGING
    odd_operands = plan.on_gpu and not (a.whole_vectors and b.whole_vectors)
    problem = problem._replace(
        k=a.shape[-1],
        a=storage_of(a, is_first=True),
        b=storage_of(b, is_first=False),
        may_share_k=not (lines or options.split_k or isinstance(options.config, Config)),
        odd_result=plan.on_gpu and not (is_storable(c) or stages),
        odd_operands=odd_operands,
    )
    keywords, slices = _choose(plan, problem, options)
    share = keywords.get("share")
    steps = cdiv(problem.k, keywords["BLOCK_K"])
    slice_steps = max(cdiv(steps, slices), 1)
    slices = slices if share else cdiv(steps, slice_steps)  # none is left empty
    keywords = {"share": None} | keywords | arithmetic.keywords
    if plan.on_gpu and not lines:
        keywords["EVICT_A"] = _eviction(a, problem.batches, cdiv(c.shape[-1], keywords["BLOCK_N"]))
        keywords["EVICT_B"] = _eviction(b, problem.batches, cdiv(c.shape[-2], keywords["BLOCK_M"]))
    if slices > 1:
        partials = padded(plan, "the partial sums", (slices, *c.shape), arithmetic.sum)
        if not plan.on_gpu:  # a CPU's dot would copy b to compute the padding
            partials = partials.viewed((slices, *c.shape), partials.strides)
        sliced = a, b, partials, None, lines
        _launch(plan, kernels.product, sliced, (problem.batches, slices), slice_steps, ACTIVATION=None, **keywords)
        add_slices(plan, partials, c, bias, options.activation, lines)
        return
    keywords |= {"ACTIVATION": options.activation, "SCATTERS": problem.odd_result}
    with staged(plan, c, stages) as into:
        _launch(plan, kernels.product, (a, b, into, bias, lines), (problem.batches,), None, **keywords)


def _choose(plan: Plan, problem: Problem, options: ProductOptions) -> Choice:
    slices = most_slices(options.split_k)
    if plan.on_gpu or isinstance(options.config, Config):
        return plan.choose(problem, options.config, slices)
    return plan.pick(shares.ranked(problem, plan.device, slices), options.config)


def _eviction(operand: Operand, batches: int, readers: int) -> str:
    """A large operand that is soon done with should not push out of L2 what would then have to be written back."""
    is_passing = readers <= _MOST_READERS and math.prod(operand.shape[:-2]) == batches
    is_large = math.prod(operand.shape) * operand.element.size >= _STREAMED_BYTES
    return "evict_first" if is_passing and is_large else ""


def _plan_repair(plan: Plan, problem: Problem, arrays: Any, activation: str | None) -> None:
    plain = (choice.keywords for choice in ranked(problem._replace(in_parts=False), plan.device, slices=1))
    keywords = next(each for each in plain if each["BLOCK_M"] * each["BLOCK_N"] <= _MOST_REPAIRED)
    _launch(plan, kernels.repair, arrays, (problem.batches,), ACTIVATION=activation, **keywords)


def most_slices(split_k: Any) -> int | None:
    return split_k and min(operator.index(split_k), I32.limits[1])  # no grid has more


def _launch(plan: Plan, kernel: Any, arrays: Any, copies: tuple[int, ...], *others: Any, **keywords: Any) -> None:
    """Launches a kernel that takes a, b, c, the bias and their layouts, with a program for each tile of c."""
    m, n = arrays[2].shape[-2:]
    rows, columns, *_ = keywords.get("share") or (keywords["BLOCK_M"], keywords["BLOCK_N"])
    grid = cdiv(m, rows) * cdiv(n, columns), *copies
    layouts = list(_layouts(arrays))
    allow_tma = not plan.on_gpu or (arrays[0].whole_vectors and arrays[1].whole_vectors)
    if not allow_tma:
        layouts[:3] = (pointer_layout(plan, each) for each in arrays[:3])
    if keywords.get("SCATTERS"):  # whole vectors would invite TMA
        layouts[2] = pointer_layout(plan, arrays[2], most_bytes=8)
    plan.launch(kernel, grid, arrays, *layouts, *others, allow_tma=allow_tma, **keywords)


def _layouts(arrays: Any) -> Any:
    return arrays.layout if isinstance(arrays, Operand) else arrays and tuple(map(_layouts, arrays))


def gains_from_parts(plan: Plan, problem: Problem, config: Any, copies: int = 0) -> bool:
    """Whether full float32 goes to Hopper's tensor cores. That must pay for cutting it, and for any further copies."""
    plain = problem.element == problem.result == F32 and not problem.tf32 and not isinstance(config, Config)
    m = sum(problem.ms)
    n = sum(problem.ns)
    elements = (m + n) * problem.k + m * n // 2  # the result is only checked
    saved = problem.batches * (m * n * problem.k - elements * _REUSED_FOR_PARTS * (2 if copies else 1))
    return plain and saved >= _WORTH_PARTS * (1 + copies // 2) and plan.device.target == "sm_90a"


def aligned(plan: Plan, options: ProductOptions) -> tuple[Operand, Operand, Operand, Operand | None]:
    """a, b, the result and the bias, as stacks of matrices with the same batch axes."""
    a, b, bias = plan.inputs[:3]

    def as_stack(operand: Operand) -> Operand:
        operand = operand.broadcast(plan.results[0].shape)
        operand = operand.with_axis(-1) if len(b.shape) == 1 else operand
        return operand.with_axis(-2) if len(a.shape) == 1 else operand

    c = as_stack(plan.results[0])
    left, right = (each.broadcast(c.shape[:-2] + each.shape[-2:]) for each in as_stacks(a, b, options))
    return left, right, c, bias and as_stack(bias)


def _simplified(
    a: Operand, b: Operand, c: Operand, bias: Operand | None, on_gpu: bool
) -> tuple[Operand, Operand, Operand, Operand | None]:
    """The same product with a row-major result where it can be, and with the fewest batch axes."""
    # A CPU's vectors run along the result's rows, so it takes a matrix times a vector as a row times a matrix.
    is_column = c.shape[-1] == 1 < c.shape[-2] and not on_gpu
    if is_column or (c.tidied().by_columns and min(c.shape[-2:]) > 1):
        a, b = b.transposed(), a.transposed()
        c = c.transposed()
        bias = bias and bias.transposed()
    # M is one more batch axis, along which b is broadcast. So batches that share b become one tall product.
    stacked = [a, c, bias or c]
    walks = [(*b.strides[:-2], 0), *(each.strides[:-1] for each in stacked)]
    if c.shape[-2] == 1 and len(c.shape) > 2 and not any(b.strides[:-2]):
        walks = [(*walk[:-1], walk[-2]) for walk in walks]  # a lone row takes the stride that lets it merge
    outer, (b_walk, *walks) = merge_axes(c.shape[:-1], walks)
    b = b.viewed((*outer[:-1], *b.shape[-2:]), (*b_walk[:-1], *b.strides[-2:]))
    a, c, added = (each.with_outer_axes(outer, walk) for each, walk in zip(stacked, walks, strict=True))
    if not any(added.strides[:-1]):
        added = added.with_outer_axes((), ())
    return a.compacted().tidied(), b.compacted().tidied(), c.tidied(), bias and added


def add_slices(
    plan: Plan, partials: Operand, c: Operand, bias: Operand | None, activation: str | None, lines: Any = None,
    tile: Any = None,
) -> None:  # fmt: skip
    """With `lines`, the partials are products of parts. `tile` is a program's slices, rows and columns."""
    if tile:
        together, *tile = tile
    elif plan.on_gpu:  # it needs many small programs that each have several loads in flight
        tiles = {4: (8, 128), 16: (2, 64), 32: (1, 64), 64: (1, 64)}
        together = next((count for count in tiles if partials.shape[0] <= max(count, 8)), 64)
        tile = tiles[together]
    else:  # a CPU streams long rows
        together = 1
        tile = (16, 256) if c.shape[-2] > 1 else (1, 2048)
    arrays = partials, c, bias, lines
    keywords = {"SLICES": together, "ACTIVATION": activation}
    launch_by_tiles(plan, kernels.add_slices, c.shape, tile, arrays, *_layouts(arrays), **keywords)
