"""`blocksparse.matmul`: the shape checks, and the plan that brings every mode and transpose to one of two kernels."""

from typing import Any, NamedTuple

from tegula.errors import ShapeError
from tegula.library.blocksparse import kernels
from tegula.library.blocksparse.configurations import WGMMA_ROWS, ranked_groups, ranked_strips
from tegula.library.blocksparse.layouts import BoundOp, Layout, check_element, check_sparse, layout_of, table
from tegula.library.costs.problems import Problem
from tegula.library.planning.arithmetic import Arithmetic, arithmetic_of
from tegula.library.planning.calls import Op, call
from tegula.library.planning.copies import WORTH_REPACKING, padded, plan_copy, repacked, storable
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import OptionError, Plan
from tegula.runtime.arithmetic import cdiv

MODES = ("sdd", "dsd", "dds")


class SparseOptions(NamedTuple):
    layout: Layout
    mode: str
    trans_a: bool = False
    trans_b: bool = False
    trans_c: bool = False
    precision: str | None = None
    config: Any = None


class _Matmul(BoundOp):
    def __call__(self, a: Any, b: Any, *, config: Any = None) -> Any:
        return call(SPARSE_MATMUL, (a, b), self.options if config is None else (*self.options[:-1], config))[0]


def matmul(
    layout: Any,
    block: int,
    mode: str,
    device: Any = None,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_c: bool = False,
    *,
    precision: str | None = None,
    config: Any = None,
) -> _Matmul:
    """Returns `op(a, b)`, the product of a and b. Each of the three is transposed if its flag says so.

    The letters of `mode` say which of the result, a and b is sparse. `layout` is 0 or 1 for each block of that one as
    it is stored, and is shaped [heads, block rows, block columns]. Dense arrays are [batch, heads, rows, columns], and
    sparse ones [batch, blocks, block, block]. `device` is ignored, since the op runs wherever its operands are.
    """
    if not (isinstance(mode, str) and mode in MODES):
        raise OptionError(f"{SPARSE_MATMUL.name}: mode must be 'sdd', 'dsd' or 'dds', not {mode!r}")
    flags = bool(trans_a), bool(trans_b), bool(trans_c)
    return _Matmul(layout_of(SPARSE_MATMUL.name, layout, block), mode, *flags, precision, config)


def _result_shape(plan: Plan, options: SparseOptions) -> tuple[int, ...]:
    layout, mode, (a, b) = options.layout, options.mode, plan.inputs
    whole, sides = (layout.rows * layout.block, layout.columns * layout.block), []
    for operand, letter, transposed in zip((a, b), mode[1:], (options.trans_a, options.trans_b), strict=True):
        check_element(plan, operand)
        if letter == "s":
            check_sparse(plan, operand, layout)
        elif len(operand.shape) != 4 or operand.shape[1] != layout.heads:
            raise ShapeError(
                f"{plan.op}: {operand} does not fit {layout}. "
                f"In mode {mode} it must be shaped (batch, {layout.heads}, rows, columns)."
            )
        sides.append((whole if letter == "s" else operand.shape[2:])[:: -1 if transposed else 1])
    (m, k), (depth, n) = sides
    told = f"{a}{', transposed,' * options.trans_a} by {b}{', transposed,' * options.trans_b} with {layout}"
    if a.shape[0] != b.shape[0]:
        raise ShapeError(f"{plan.op}: cannot multiply {told}. The batches, {a.shape[0]} and {b.shape[0]}, must match.")
    if k != depth:
        raise ShapeError(f"{plan.op}: cannot multiply {told}. The inner sizes, {k} and {depth}, must match.")
    m, n = (n, m) if options.trans_c else (m, n)
    if mode != "sdd":
        return a.shape[0], layout.heads, m, n
    if (m, n) != whole:
        raise ShapeError(
            f"{plan.op}: cannot multiply {told}. The result is {m}x{n}, but the layout covers {whole[0]}x{whole[1]}."
        )
    return a.shape[0], layout.stored, layout.block, layout.block


def _plan_product(plan: Plan, *given: Any) -> None:
    options = SparseOptions(*given)
    layout, mode, turn_a, turn_b = options[:4]
    shape = _result_shape(plan, options)
    arithmetic = arithmetic_of(plan, plan.inputs, None, options.precision)
    (a, b), c = plan.inputs, plan.result(shape, arithmetic.result)
    if options.trans_c:  # the transpose of a b is bᵀ aᵀ
        a, b, turn_a, turn_b, mode = b, a, not turn_b, not turn_a, mode[0] + mode[:0:-1]
    a, b = a.transposed() if turn_a else a, b.transposed() if turn_b else b
    free = {"sdd": a.shape[3], "dsd": shape[3], "dds": shape[2]}[mode]
    repacks = (
        plan.device.target.startswith("sm_") and shape[0] * layout.stored * layout.block**2 * free >= WORTH_REPACKING
    )
    a, b = (each.compacted().tidied() for each in (a, b))
    if repacks:
        a, b = (each if each.whole_vectors else repacked(plan, each, each.by_columns) for each in (a, b))
    into = padded(plan, "the padded result", c.shape, c.element) if repacks and not storable(c) else c
    if mode == "sdd":
        _plan_sampled(plan, options, arithmetic, a, b, into)
    elif mode == "dsd":
        _plan_lines(plan, options, arithmetic, a, b, into, by_columns=turn_a, sparse_first=True)
    else:
        _plan_lines(plan, options, arithmetic, b, a, into, by_columns=not turn_b, sparse_first=False)
    if into is not c:
        plan_copy(plan, into, c)


def _plan_sampled(
    plan: Plan, options: SparseOptions, arithmetic: Arithmetic, a: Operand, b: Operand, c: Operand
) -> None:
    layout = options.layout
    problem = Problem([], [], a.shape[3], c.shape[0], arithmetic.element, arithmetic.result, arithmetic.tf32)
    ranked = ranked_groups(layout.block, problem, layout.present().sum(2), plan.device)
    keywords = plan.pick(ranked, options.config, ("BLOCK_K", "GROUP")).keywords | arithmetic.keywords
    groups = table(plan, layout, Layout.groups, keywords["GROUP"])
    grid, layouts = (groups.shape[0], c.shape[0]), (a.layout, b.layout, c.layout)
    plan.launch(kernels.sampled_product, grid, (a, b, c, groups), *layouts, BLOCK=layout.block, **keywords)


def _plan_lines(
    plan: Plan,
    options: SparseOptions,
    arithmetic: Arithmetic,
    sparse: Operand,
    dense: Operand,
    c: Operand,
    by_columns: bool,
    sparse_first: bool,
) -> None:
    layout, block = options.layout, options.layout.block
    if sparse_first and block < WGMMA_ROWS and plan.device.target == "sm_90a":
        # A small block is too short for wgmma's rows but not for its columns, so the transpose is computed.
        sparse, dense, c, sparse_first = sparse.transposed(), dense.transposed(), c.transposed(), False
    batches, heads, (held, free) = *c.shape[:2], c.shape[2:][:: 1 if sparse_first else -1]
    mean_depth = block * cdiv(layout.stored, max(heads * held // block, 1))
    problem = Problem([held], [free], mean_depth, batches * heads, arithmetic.element, c.element, arithmetic.tf32)
    ranked = ranked_strips(block, problem, dense.shape[2 if sparse_first else 3], plan.device)
    keywords = plan.pick(ranked, options.config, ("STRIP", "BLOCK_K", "GROUP")).keywords | arithmetic.keywords
    if block % keywords["BLOCK_K"]:
        raise OptionError(f"{plan.op}: the config's BLOCK_K, {keywords['BLOCK_K']}, must divide the block, {block}")
    processors = max(plan.processors // keywords.get("num_ctas", 1), 1) if keywords.get("persistent") else 1
    strips, band = cdiv(free, keywords["STRIP"]), keywords.pop("GROUP")
    tasks = table(plan, layout, Layout.tasks, by_columns, strips, band, processors)
    arrays = sparse, dense, c, tasks, table(plan, layout, Layout.entries, by_columns)
    layouts, keywords = (each.layout for each in arrays[:3]), keywords | {"BLOCK": block, "SPARSE_FIRST": sparse_first}
    plan.launch(kernels.product_with_sparse, (tasks.shape[0], batches), arrays, *layouts, **keywords)


SPARSE_MATMUL = Op("blocksparse.matmul", _plan_product, lambda _: ("a", "b"))
