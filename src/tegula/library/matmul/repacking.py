"""Decides which of a product's operands a GPU copies first, since it would read them slowly as they lie."""

import itertools
import math

from tegula.library.costs.configurations import least_clocks
from tegula.library.costs.problems import Problem, Storage, storage_of
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.copies import is_worth_repacking, padded_bytes, repacked
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan

_REUSED = 16  # times that an element must be used for a copy of it to pay
_REUSED_WORD = 64  # the same for 32 bits or more, which `cp.async` can load one by one
_SHORT = 128  # elements of a side
_SMALL = 1 << 29  # multiply-adds
_COPY_CLOCKS = 3300  # of a copy's launch
_COPY_RATE = 10  # bytes in a clock, on one multiprocessor


def repacked_where_it_pays(
    plan: Plan, problem: Problem, a: Operand, b: Operand, arithmetic: Arithmetic
) -> tuple[Operand, Operand]:
    if not is_worth_repacking(plan, problem.work):
        return a, b
    if (problem.element.size == 2 or problem.tf32) and not (a.whole_vectors and b.whole_vectors):
        return _quickest(plan, problem, a, b)
    return (a, b) if _reads_as_they_lie(problem) else readable(plan, a, b, arithmetic)


def _reads_as_they_lie(problem: Problem) -> bool:
    """Whether a few steps, or slow FMAs, lose less to odd or turned rows than a copy would cost."""
    is_small = problem.work < _SMALL
    if problem.k <= _SHORT and problem.element.size > 1:
        return is_small or min(*problem.ms, *problem.ns) <= _SHORT
    return is_small and problem.element.size >= 4 and not problem.tf32


def _may_copy(problem: Problem, operand: Operand, copy_bytes: int) -> bool:
    """Only what is used often. Padding may make very short rows many times as large, which the result must dwarf."""
    elements = math.prod(operand.shape)
    result_bytes = problem.batches * sum(problem.ms) * sum(problem.ns) * problem.result.size
    return problem.work >= _REUSED * elements and copy_bytes <= 2 * elements * operand.element.size + result_bytes // 8


def _quickest(plan: Plan, problem: Problem, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """With the copies that the cost model favours. Threads load the operands unless both end up fit for TMA."""
    as_they_lie = storage_of(a, is_first=True), storage_of(b, is_first=False)
    as_copies = [Storage(along_k=each.along_k or problem.tf32) for each in as_they_lie]
    odd = [place for place, each in enumerate((a, b)) if not each.whole_vectors]
    rows = a if as_copies[0].along_k else a.transposed(), b.transposed() if as_copies[1].along_k else b
    sizes = [padded_bytes(each.shape, each.element) for each in rows]
    worthy = [place for place in odd if _may_copy(problem, rows[place], sizes[place])]

    def clocks(copied: tuple[int, ...]) -> float:
        left, right = (as_copies[place] if place in copied else as_they_lie[place] for place in (0, 1))
        product = problem._replace(a=left, b=right, odd_operands=len(copied) < len(odd), may_share_k=True)
        size = sum(sizes[place] for place in copied)
        return least_clocks(product, plan.device) + len(copied) * _COPY_CLOCKS + size / (_COPY_RATE * plan.processors)

    best = min((each for count in (0, 1, 2) for each in itertools.combinations(worthy, count)), key=clocks)
    if 0 in best:
        a = repacked(plan, a, by_columns=not as_copies[0].along_k)
    if 1 in best:
        b = repacked(plan, b, by_columns=as_copies[1].along_k)
    return a, b


def readable(
    plan: Plan, a: Operand, b: Operand, arithmetic: Arithmetic, is_ragged: bool = False
) -> tuple[Operand, Operand]:
    """The operands, with a copy of each that is used often enough and does not suit TMA or the tensor cores."""
    # wgmma reads 8-bit and tf32 operands only along K. One tf32 operand may lie across, and goes through registers.
    narrow = arithmetic.element.size == 1
    both_across = arithmetic.tf32 and a.by_columns and not b.by_columns
    # Where a's rows are cut into groups, which may start anywhere, TMA takes it only along K.
    prefers_a = is_ragged or math.prod(a.shape) <= math.prod(b.shape)
    turn_a = (narrow and a.by_columns) or (both_across and prefers_a)
    turn_b = (narrow and not b.by_columns) or (both_across and not prefers_a)
    m, n = a.shape[-2], b.shape[-1]
    reused = _REUSED_WORD if arithmetic.element.size >= 4 else _REUSED
    if (turn_a and n >= _REUSED) or (not a.whole_vectors and n >= reused):
        a = repacked(plan, a, by_columns=a.by_columns and not turn_a)
    if (turn_b and m >= _REUSED) or (not b.whole_vectors and m >= reused):
        b = repacked(plan, b, by_columns=b.by_columns or turn_b)
    return a, b
