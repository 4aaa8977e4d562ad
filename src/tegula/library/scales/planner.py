"""Plans `matmul` with scales, and the op that applies scales to an array, which the gradients need."""

import math

import tegula.language as tl
from tegula.ir.types import F32, F64
from tegula.library.costs.problems import Problem, storage_of
from tegula.library.matmul.planner import add_slices, aligned, most_slices
from tegula.library.matmul.repacking import readable
from tegula.library.planning.arithmetic import arithmetic_of
from tegula.library.planning.copies import as_matrices, is_worth_repacking, launch_by_tiles, padded, staged
from tegula.library.planning.operands import Operand, merge_axes
from tegula.library.planning.plans import Plan
from tegula.library.scales import kernels
from tegula.library.scales.blocks import Scales, Scaling, scales_of
from tegula.library.scales.configurations import choose
from tegula.library.scales.shapes import ApplicationOptions, ScaledOptions
from tegula.runtime.arithmetic import cdiv


def _along_k(array: Operand | None, operand: Operand, rank: int, is_second: bool) -> Scales | None:
    """The operand's scales, with K last, for a product of that rank."""
    if (scales := scales_of(array, operand)) is None:
        return None
    scales = scales.with_rank(rank)
    return scales.transposed() if is_second and len(operand.shape) > 1 else scales


def _one_tall_product(
    a: Operand, b: Operand, c: Operand, bias: Operand | None, scaling: Scaling
) -> tuple[Operand, Operand, Operand, Operand | None, Scaling]:
    """Joins the batches of a into one matrix, if they share b and each array's rows follow on evenly."""
    rows = c.shape[:-1]
    stacked = [a, c, bias or c, scaling.a.array.broadcast(scaling.a.array.shape) if scaling.a else c]
    shares_b = not any(b.strides[:-2]) and not (scaling.b and any(scaling.b.blocks[:-2]))
    if not shares_b or (scaling.a and not {*scaling.a.blocks[:-1]} <= {1, None}):
        return a, b, c, bias, scaling
    long = [axis for axis, side in enumerate(rows) if side != 1] or [0]
    strides = [[each.strides[axis] for axis in long] for each in stacked]
    tall, walks = merge_axes(tuple(rows[axis] for axis in long), strides)
    if len(tall) > 1:
        return a, b, c, bias, scaling
    a, c, added, scales = (each.with_outer_axes(tall, walk) for each, walk in zip(stacked, walks, strict=True))
    if scaling.a:
        scaling = scaling._replace(a=Scales(scales, (1 if any(scaling.a.blocks[:-1]) else None, scaling.a.blocks[-1])))
    if scaling.b:
        scaling = scaling._replace(b=Scales(_last_matrix(scaling.b.array), scaling.b.blocks[-2:]))
    return a, _last_matrix(b), c, bias and added, scaling


def _last_matrix(operand: Operand) -> Operand:
    return operand.viewed(operand.shape[-2:], operand.strides[-2:])


def _simplified(plan: Plan, options: ScaledOptions) -> tuple[Operand, Operand, Operand, Operand | None, Scaling]:
    """a, b, the result, the bias and the scales, as the kernel takes them."""
    a, b, _, a_scales, b_scales = plan.inputs
    left, right, c, bias = aligned(plan, options.product)
    rank = len(c.shape)
    scaling = Scaling(_along_k(a_scales, a, rank, False), _along_k(b_scales, b, rank, True), options.factor)
    a, b, c, bias, scaling = _one_tall_product(left, right, c, bias, scaling)
    if bias and not any(bias.strides[:-1]):
        bias = bias.with_outer_axes((), ())
    return a.compacted().tidied(), b.compacted().tidied(), c.tidied(), bias, scaling


def plan_scaled(plan: Plan, options: ScaledOptions) -> None:
    arithmetic = arithmetic_of(plan, options.precision)
    a, b, c, bias, scaling = _simplified(plan, options)
    *batch, m, n = c.shape
    repacks = is_worth_repacking(plan, math.prod(c.shape) * a.shape[-1])
    if repacks:
        a, b = readable(plan, a, b, arithmetic)
    storages = storage_of(a, is_first=True), storage_of(b, is_first=False)
    problem = Problem([m], [n], a.shape[-1], math.prod(batch), a.element, c.element, arithmetic.tf32, *storages)
    problem = problem._replace(narrow=arithmetic.narrow)
    keywords, slices = choose(plan, problem, scaling, options.config, most_slices(options.split_k))
    keywords = keywords | arithmetic.keywords | scaling.keywords
    steps = cdiv(problem.k, keywords["BLOCK_K"])
    slice_steps = max(cdiv(steps, slices), 1)
    slices = cdiv(steps, slice_steps)  # none is left empty

    def launch(stack: Operand, added: Operand | None, activation: str | None) -> None:
        grid = cdiv(m, keywords["BLOCK_M"]) * cdiv(n, keywords["BLOCK_N"]), problem.batches, stack.shape[0]
        arrays = a, b, stack, added, *scaling.arrays
        others = a.layout, b.layout, stack.layout, added and added.layout, *scaling.arguments, slice_steps
        plan.launch(kernels.scaled_product, grid, arrays, *others, ACTIVATION=activation, **keywords)

    if slices > 1:
        partials = padded(plan, "the partial sums", (slices, *c.shape), F64 if arithmetic.sum == F64 else F32)
        launch(partials, None, None)
        add_slices(plan, partials, c, bias, options.activation)
    else:
        with staged(plan, c, repacks) as into:
            launch(into.with_axis(-1 - len(c.shape)), bias, options.activation)


def plan_application(plan: Plan, options: ApplicationOptions) -> None:
    x = as_matrices(plan.inputs[0])
    result = as_matrices(plan.results[0])
    scales = plan.inputs[1] and Scales(plan.inputs[1], options.blocks).with_rank(len(x.shape))
    arrays = x, scales and scales.array, result
    layouts = [each and each.layout for each in arrays]
    is_wide = any(each and each.element == F64 for each in arrays)
    keywords = {"BLOCKS": scales and scales.blocks, "SUM": tl.float64 if is_wide else tl.float32}
    launch_by_tiles(plan, kernels.apply_scales, result.shape, (8, 256), arrays, *layouts, options.factor, **keywords)
