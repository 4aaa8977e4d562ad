"""Chooses how a CPU's convolution becomes products: what is copied first, and which loops make each side.

Every arrangement gives the same sums. Their times are estimated in clocks of one thread, with vectors of 16.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tegula.driver.dlpack import row_major_strides
from tegula.library.convolution.cpu import loops
from tegula.library.convolution.cpu.loops import Contraction, is_run
from tegula.library.convolution.cpu.padding import is_turned_first, offset_of, padded_copy
from tegula.library.convolution.cpu.phases import Phase
from tegula.library.convolution.cpu.views import size_of
from tegula.library.convolution.geometry import Geometry
from tegula.library.convolution.packing import with_channels_last
from tegula.library.planning.operands import Operand, round_up
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

_MOST_PRODUCTS = 128
_ROWS, _COLUMNS, _DEPTH = 512, 256, 256  # of the largest tile
_BLOCK_ROWS = 6
_LANES = 16
_CACHED = 1 << 17  # elements of B

_LAUNCH = 5000
_PROGRAM = 500
_DOT = 400
_STEP = 8  # along K, for its addresses
# For each element
_PADDING = 0.4
_TURNING = 0.8
_PACKING = 0.1  # twice that if it is transposed
_UNCACHED = 0.15
_GATHER = 2.0
_TRANSPOSED_STORE = 0.4
_SCATTER = 4.0


class Arrangement(NamedTuple):
    phases: list[list[Phase]]
    turns: bool  # whether the filter, or for its gradient the features, are copied so that columns are consecutive
    form: str = ""  # or "by images", or "transposed"


def arranged(
    plan: Plan, geometry: Geometry, role: str, arrays: Sequence[Operand]
) -> tuple[tuple[Operand, Operand], list[Contraction]]:
    """`arrays` are the source, the filter and the features or the image. It gives the two factors, and the products."""
    source, *others = arrays
    second = _second_factor(role)
    best = min(_candidates(plan, geometry, role, arrays), key=lambda each: _clocks(plan, each, role, arrays))
    shape, before = loops.padding_for(source, best.phases)
    if tuple(shape) != source.shape:
        source = padded_copy(plan, source, shape, before)
    if best.turns:
        others[second] = _turned(plan, others[second])
    products = _products(best, role, offset_of(before, source), [source, *others])
    if best.form == "transposed":
        return (others[second], source), products
    return (source, others[second]), products


def _second_factor(role: str) -> int:
    """Its index among the arrays after the source. It is the filter, unless that is the result."""
    return 1 if role == "filter" else 0


def _candidates(plan: Plan, geometry: Geometry, role: str, arrays: Sequence[Operand]) -> Iterator[Arrangement]:
    _, w, result = arrays
    second = result if role == "filter" else w
    earlier = None
    for cuts in range(len(geometry.axes) + 1):
        if cuts and geometry.axes[cuts - 1].taps > _MOST_PRODUCTS:
            return
        phases = loops.phases_with_cuts(geometry, role, cuts)
        if cuts and math.prod(map(len, phases)) > _MOST_PRODUCTS:
            return
        for turns in (False, True) if second.strides[-1] != 1 else (False,):
            if phases != earlier:
                yield Arrangement(phases, turns)
                if role != "filter" and result.strides[-1] != 1:
                    yield Arrangement(phases, turns, "by images")
        if not cuts and role != "filter" and math.prod(map(len, phases)) == 1 and not plan.inputs[2]:
            yield Arrangement(phases, False, "transposed")
        earlier = phases


def _turned(plan: Plan | None, array: Operand) -> Operand:
    """A copy whose last axis is consecutive. Without a plan, it only has that copy's strides."""
    *outer, last = range(len(array.shape))
    order = [*sorted(outer, key=lambda axis: -abs(array.strides[axis])), last]
    moved = array.permuted(order)
    copy = with_channels_last(plan, moved) if plan else moved.viewed(moved.shape, row_major_strides(moved.shape))
    return copy.permuted([order.index(axis) for axis in sorted(order)])


def _products(arrangement: Arrangement, role: str, origin: int, arrays: Sequence[Operand]) -> list[Contraction]:
    products = loops.contractions_of(arrangement.phases, origin, *arrays)
    if role == "filter":  # whose rows follow the result
        products = [each.for_filter() for each in products]
        products = [each._replace(rows=loops.ordered(each.rows, "c")) for each in products]
    elif arrangement.form == "by images":
        products = [each.by_images() for each in products]
    elif arrangement.form == "transposed":
        products = [each.transposed() for each in products]
    return loops.in_memory_order(products)


def _clocks(plan: Plan, arrangement: Arrangement, role: str, arrays: Sequence[Operand]) -> float:
    source, *others = arrays
    second = _second_factor(role)
    copies = []
    shape, _ = loops.padding_for(source, arrangement.phases)
    if tuple(shape) != source.shape:
        copies.append(math.prod(shape) * _PADDING)
        if is_turned_first(source, shape):
            copies.append(math.prod(source.shape) * _TURNING)
        source = source._replace(strides=(0,) * len(shape))  # its rows are no longer one run
    elements = math.prod(others[second].shape)
    if arrangement.turns:
        copies.append(elements * _TURNING)
        others[second] = _turned(None, others[second])
    products = _products(arrangement, role, 0, [source, *others])
    if not products:
        return 0
    packing = _packing_clocks(products)
    if elements > _CACHED:
        packing += _UNCACHED
    storing = _storing_clocks(products)
    multiplying = sum(_product_clocks(each, packing, storing) for each in products)
    return sum(copies) + len(copies) * _LAUNCH * plan.processors + multiplying


def _packing_clocks(products: list[Contraction]) -> float:
    if is_run(products, "columns", "b"):
        return _PACKING
    return 2 * _PACKING if is_run(products, "steps", "b") else _GATHER


def _storing_clocks(products: list[Contraction]) -> float:
    if is_run(products, "columns", "c"):
        return 0
    return _TRANSPOSED_STORE if is_run(products, "rows", "c") else _SCATTER


def _product_clocks(product: Contraction, packing: float, storing: float) -> float:
    """`packing` is for each element of B, and `storing` for each of the result."""
    m = size_of(product.rows)
    n = size_of(product.columns)
    k = product.depth
    rows = round_up(m, _BLOCK_ROWS)
    vectors = cdiv(n, _LANES)
    down = cdiv(m, _ROWS)
    tiles = down * cdiv(n, _COLUMNS)
    dots = size_of(product.passes) * cdiv(size_of(product.steps), _DEPTH)
    multiplying = rows * k * max(vectors / 2, 0.75)
    summing = dots * (rows * (1.5 * vectors + 2) + tiles * _DOT)
    moving = down * k * (vectors * _LANES * packing + _STEP) + m * n * storing
    return size_of(product.batches) * (multiplying + summing + moving + tiles * _PROGRAM)
