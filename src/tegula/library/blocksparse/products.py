"""`blocksparse.matmul`: the shape checks, and the plan that brings every mode and transpose to one of two kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula.errors import ShapeError
from tegula.library.blocksparse import kernels
from tegula.library.blocksparse.configurations import WGMMA_ROWS, ranked_groups, ranked_strips
from tegula.library.blocksparse.sparsity import Sparsity, check_divides_block, check_element, check_sparse, table
from tegula.library.costs.problems import Problem
from tegula.library.matmul.shapes import cannot_multiply
from tegula.library.planning.arithmetic import arithmetic_of, result_type
from tegula.library.planning.copies import is_worth_repacking, repacked, staged
from tegula.library.planning.operands import Operand, Result
from tegula.library.planning.plans import Plan, check_config
from tegula.runtime.arithmetic import cdiv

_READS_FOR_A_COPY = 8  # of each element
_READS_FOR_A_LAUNCH = 1 << 24  # elements


class SparseOptions(NamedTuple):
    sparsity: Sparsity
    mode: str  # "s" or "d" for each of the result, a and b
    trans_a: bool = False
    trans_b: bool = False
    trans_c: bool = False
    precision: str | None = None
    config: Any = None


def _sides(operand: Operand, letter: str, transposed: bool, options: SparseOptions) -> Sequence[int]:
    """The rows and columns of a factor's matrices, as they are multiplied."""
    sparsity = options.sparsity
    check_element(operand)
    if letter == "s":
        check_sparse(operand, sparsity)
    elif len(operand.shape) != 4 or operand.shape[1] != sparsity.heads:
        raise ShapeError(
            f"{operand} does not fit {sparsity}. "
            f"In mode {options.mode} it must be shaped (batch, {sparsity.heads}, rows, columns)."
        )
    sides = sparsity.sides if letter == "s" else operand.shape[2:]
    return sides[::-1] if transposed else sides


def infer_product(inputs: Sequence[Operand], outputs: Sequence[Operand], options: SparseOptions) -> list[Result]:
    a, b = inputs
    sparsity = options.sparsity

    def mismatch(reason: str) -> ShapeError:
        return ShapeError(f"{cannot_multiply(a, b, options.trans_a, options.trans_b)} with {sparsity}. {reason}.")

    m, k = _sides(a, options.mode[1], options.trans_a, options)
    depth, n = _sides(b, options.mode[2], options.trans_b, options)
    if a.shape[0] != b.shape[0]:
        raise mismatch(f"The batches, {a.shape[0]} and {b.shape[0]}, must match")
    if k != depth:
        raise mismatch(f"The inner sizes, {k} and {depth}, must match")
    if options.trans_c:
        m, n = n, m
    element = result_type(inputs, options.precision, outputs[0].element if outputs else None)
    if options.mode != "sdd":
        check_config(options.config, ("STRIP", "BLOCK_K", "GROUP"))
        check_divides_block(options.config, "BLOCK_K", sparsity)
        return [Result((a.shape[0], sparsity.heads, m, n), element)]
    if (m, n) != sparsity.sides:
        raise mismatch(f"The result is {m}x{n}, but the layout covers {sparsity.sides[0]}x{sparsity.sides[1]}")
    check_config(options.config, ("BLOCK_K", "GROUP"))
    return [Result((a.shape[0], sparsity.stored, sparsity.block, sparsity.block), element)]


def plan_product(plan: Plan, options: SparseOptions) -> None:
    sparsity, mode, turn_a, turn_b = options[:4]
    a, b = plan.inputs
    [c] = plan.results
    if options.trans_c:  # the transpose of a b is bᵀ aᵀ
        a, b = b, a
        turn_a, turn_b = not turn_b, not turn_a
        mode = mode[0] + mode[2] + mode[1]
    a = (a.transposed() if turn_a else a).compacted().tidied()
    b = (b.transposed() if turn_b else b).compacted().tidied()
    dense_side = {"sdd": a.shape[3], "dsd": c.shape[3], "dds": c.shape[2]}[mode]
    if repacks := is_worth_repacking(plan, c.shape[0] * sparsity.stored * sparsity.block**2 * dense_side):
        a, b = (each if each.whole_vectors else repacked(plan, each, each.by_columns) for each in (a, b))
    with staged(plan, c, repacks) as into:
        if mode == "sdd":
            _plan_sampled(plan, options, a, b, into)
        elif mode == "dsd":
            _plan_lines(plan, options, a, b, into, by_columns=turn_a, sparse_first=True)
        else:
            _plan_lines(plan, options, b, a, into, by_columns=not turn_b, sparse_first=False)


def _with_long_rows(plan: Plan, sparsity: Sparsity, dense: Operand, lines: int) -> Operand:
    """For an operand of whose rows in memory each block reads only its own side, from that many of them.

    TMA takes as long for 32 bytes of a row as for 128, so an operand that is read often is worth transposing first.
    """
    has_short_rows = plan.device.target == "sm_90a" and sparsity.block * dense.element.size <= 32
    reads = sparsity.stored * sparsity.block * lines
    is_worth_it = has_short_rows and reads >= max(_READS_FOR_A_COPY * math.prod(dense.shape), _READS_FOR_A_LAUNCH)
    return repacked(plan, dense, not dense.by_columns) if is_worth_it else dense


def _plan_sampled(plan: Plan, options: SparseOptions, a: Operand, b: Operand, c: Operand) -> None:
    sparsity = options.sparsity
    arithmetic = arithmetic_of(plan, options.precision)
    problem = Problem([], [], a.shape[3], c.shape[0], arithmetic.element, arithmetic.result, arithmetic.tf32)
    # Short rows are slow to fetch, so an operand that has them had better be the one that a group shares.
    by_columns = plan.on_gpu and sparsity.block * b.element.size < 128 and not (a.by_columns or b.by_columns)
    if by_columns:
        a, b, c = b.transposed(), a.transposed(), c.transposed()
    if not b.by_columns:
        b = _with_long_rows(plan, sparsity, b, c.shape[0] * b.shape[2])
    ranked = ranked_groups(sparsity.block, problem, sparsity.present(by_columns).sum(2), plan.device)
    keywords = plan.pick(ranked, options.config).keywords | arithmetic.keywords | {"BLOCK": sparsity.block}
    groups = table(plan, sparsity, Sparsity.groups, by_columns, keywords["GROUP"])
    grid = groups.shape[0], c.shape[0]
    plan.launch(kernels.sampled_product, grid, (a, b, c, groups), a.layout, b.layout, c.layout, **keywords)


def _plan_lines(
    plan: Plan,
    options: SparseOptions,
    sparse: Operand,
    dense: Operand,
    c: Operand,
    by_columns: bool,
    sparse_first: bool,
) -> None:
    sparsity = options.sparsity
    block = sparsity.block
    arithmetic = arithmetic_of(plan, options.precision)
    if sparse_first and block < WGMMA_ROWS and plan.device.target == "sm_90a":
        # A small block is too short for wgmma's rows but not for its columns, so the transpose is computed.
        sparse, dense, c = sparse.transposed(), dense.transposed(), c.transposed()
        sparse_first = False
    batches, heads, held, free = (c if sparse_first else c.transposed()).shape
    if dense.by_columns == sparse_first:
        dense = _with_long_rows(plan, sparsity, dense, batches * free)
    mean_depth = block * cdiv(sparsity.stored, max(heads * held // block, 1))
    problem = Problem([held], [free], mean_depth, batches * heads, arithmetic.element, c.element, arithmetic.tf32)
    ranked = ranked_strips(block, problem, dense.shape[2 if sparse_first else 3], plan.device)
    keywords = plan.pick(ranked, options.config).keywords | arithmetic.keywords
    keywords |= {"BLOCK": block, "SPARSE_FIRST": sparse_first}
    processors = max(plan.processors // keywords.get("num_ctas", 1), 1) if keywords.get("persistent") else 1
    band = keywords.pop("GROUP")
    tasks = table(plan, sparsity, Sparsity.tasks, by_columns, cdiv(free, keywords["STRIP"]), band, processors)
    entries = table(plan, sparsity, Sparsity.entries, by_columns)
    grid = tasks.shape[0], batches
    layouts = sparse.layout, dense.layout, c.layout
    plan.launch(kernels.product_with_sparse, grid, (sparse, dense, c, tasks, entries), *layouts, **keywords)
