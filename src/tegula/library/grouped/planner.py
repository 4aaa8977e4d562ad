"""Plans `grouped_matmul`, and the products that give its matrices' gradient."""

from tegula.ir.types import I32, I64, Scalar
from tegula.library.costs.problems import Problem, storage_of
from tegula.library.grouped import kernels
from tegula.library.grouped.shapes import GroupedOptions
from tegula.library.matmul.repacking import readable
from tegula.library.planning.arithmetic import arithmetic_of
from tegula.library.planning.copies import is_worth_repacking, pointer_layout, repacked, staged
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
from tegula.library.scales.blocks import Scaling, scales_of
from tegula.library.scales.configurations import choose
from tegula.runtime.arguments import Int64
from tegula.runtime.arithmetic import cdiv

_SAMPLES = 8  # groups that stand for all in the cost model
_MANY_ROWS = 1 << 30


def _counted(rows: int, reached: int) -> tuple[int, Scalar]:
    """The rows as a kernel's argument, and the type of its tables, which must hold the row that tiles reach."""
    return (Int64(rows), I64) if reached >= _MANY_ROWS else (rows, I32)


def _likely_heights(rows: int, groups: int) -> tuple[list[int], int]:
    """Sizes that are spread as a router's are, from half the mean to one and a half, and how often they repeat."""
    occupied = max(min(groups, rows), 1)
    samples = min(occupied, _SAMPLES)
    heights = [cdiv(rows * (samples + 2 * at + 1), 2 * samples * occupied) for at in range(samples)]
    return heights, round(occupied / samples)


def _dealt_tiles(plan: Plan, ends: Operand, rows: int, height: int, band: int) -> Operand:
    """The table of the tiles of rows. Each group, and the rows after the last, may end with a tile of a single row."""
    [groups] = ends.shape
    ragged = min(groups + 1, rows)
    slots = ragged + (rows - ragged) // height
    rows, element = _counted(rows, slots * height)
    table = plan.allocate("the table of tiles", (slots, kernels.FIELDS.value), element)
    sizes = ends.strides[0], groups, rows, slots
    plan.launch(kernels.deal_tiles, (groups + 1,), (ends, table), *sizes, BLOCK_M=height, GROUP_M=band)
    return table


def plan_grouped(plan: Plan, options: GroupedOptions) -> None:
    a, b, ends, a_scales, b_scales = plan.inputs
    c = plan.results[0].tidied()
    if 0 in c.shape:
        return
    rows, n = c.shape
    arithmetic = arithmetic_of(plan, options.precision)
    second = scales_of(b_scales, b)
    scaling = Scaling(scales_of(a_scales, a), second and second.transposed(), options.factor)
    a = a.tidied()
    b = (b.transposed() if options.transpose_b else b).tidied()
    repacks = is_worth_repacking(plan, rows * n * a.shape[1])
    if repacks:
        a, b = readable(plan, a, b, arithmetic, is_ragged=True)

    heights, repeats = _likely_heights(rows, b.shape[0])
    storages = storage_of(a, is_first=True), storage_of(b, is_first=False)
    problem = Problem(heights, [n], a.shape[1], repeats, a.element, c.element, arithmetic.tf32, *storages)
    problem = problem._replace(narrow=arithmetic.narrow, ragged=True)
    keywords = choose(plan, problem, scaling, options.config, 1).keywords
    keywords = keywords | arithmetic.keywords | scaling.keywords
    table = _dealt_tiles(plan, ends, rows, keywords["BLOCK_M"], keywords.pop("GROUP_M"))
    with staged(plan, c, repacks) as into:
        grid = (table.shape[0] * cdiv(into.shape[1], keywords["BLOCK_N"]),)
        arrays = a, b, into, table, *scaling.arrays
        others = a.layout, b.layout, pointer_layout(plan, into), *scaling.arguments
        plan.launch(kernels.grouped_product, grid, arrays, *others, **keywords)


def _by_rows(plan: Plan, operand: Operand) -> Operand:
    """A group may start at any row, so TMA can read it only if every row starts on a multiple of 16 bytes."""
    is_readable = operand.whole_vectors and not operand.by_columns
    return operand if is_readable else repacked(plan, operand, by_columns=False)


def plan_outer_products(plan: Plan, options: GroupedOptions) -> None:
    a, b = (each.tidied() for each in plan.inputs[:2])
    ends = plan.inputs[2]
    c = plan.results[0].tidied()
    if 0 in c.shape:
        return
    groups, m, n = c.shape
    rows = a.shape[0]
    arithmetic = arithmetic_of(plan, options.precision)
    repacks = is_worth_repacking(plan, rows * m * n)
    if repacks:
        a = _by_rows(plan, a)
        b = _by_rows(plan, b)

    storages = storage_of(a.transposed(), is_first=True), storage_of(b, is_first=False)
    problem = Problem([m], [n], cdiv(rows, groups), groups, a.element, c.element, arithmetic.tf32, *storages)
    keywords = plan.choose(problem, options.config, 1).keywords | arithmetic.keywords
    rows, element = _counted(rows, rows)
    bounds = plan.allocate("the groups' bounds", (groups + 1,), element)
    plan.launch(kernels.find_bounds, (groups + 1,), (ends, bounds), ends.strides[0], rows)
    with staged(plan, c, repacks) as into:
        grid = cdiv(m, keywords["BLOCK_M"]) * cdiv(into.shape[2], keywords["BLOCK_N"]), groups
        layouts = pointer_layout(plan, a), pointer_layout(plan, b), into.layout
        plan.launch(kernels.outer_products, grid, (a, b, into, bounds), *layouts, **keywords)
