"""Chooses a dot's micro-kernel, and calls it for each strip of A's rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.dot import subnormals
from tegula.backends.cpu.dot.amx import AmxProduct
from tegula.backends.cpu.dot.blocked import BlockedProduct, UnpackedProduct
from tegula.backends.cpu.dot.epilogues import Epilogue
from tegula.backends.cpu.dot.extents import Extents
from tegula.backends.cpu.dot.folded import folded
from tegula.backends.cpu.dot.instructions import deep_instructions, plain_instruction
from tegula.backends.cpu.dot.lookahead import Lookahead, Trip
from tegula.backends.cpu.dot.operands import Multiplicand
from tegula.backends.cpu.dot.outlets import outlet_for
from tegula.backends.cpu.dot.packing import as_panels, as_rows
from tegula.backends.cpu.dot.products import DotArguments, NeededSides, PanelProduct, Product, Rows, Tables
from tegula.backends.cpu.dot.tables import as_tables, is_separable
from tegula.backends.cpu.dot.thin import ColumnProduct, RowProduct, ThinProduct
from tegula.backends.cpu.loops.copies import copy
from tegula.backends.cpu.loops.scratch import ScratchArray
from tegula.backends.cpu.loops.sweeps import rounded_up
from tegula.backends.cpu.loops.tiles import Tiles
from tegula.backends.cpu.machine import Machine
from tegula.ir.nodes import Op
from tegula.ir.types import BF16, Scalar

_STRIP = 64  # rows

# Up to so many rows of A read B too few times to repay packing it:
_FEW_ROWS = 12
_FEW_FOR_STREAMS = 16  # if B has long rows that can be read in place
_FEW_FOR_COLUMNS = 8  # if B lies by columns
_FEW_FOR_PANELS = 64  # if B can be read in place, and comes from the second cache for each block of rows
_FEW_FOR_DEEP = 4  # if packing would allow a deeper instruction

_FEW_COLUMNS = 16
_MANY_COLUMNS = 128
_SHALLOW = 16  # rows of B, whose packed copy stays in the first cache


def dot(tiles: Tiles, op: Op, result: ScratchArray, trip: Trip, extents: Extents, epilogue: Epilogue | None) -> Term:
    """It gives whether it has run the epilogue, in which case the result is not written."""
    adds = trip.adds
    code = tiles.code
    left, right, accumulator = op.operands
    *batches, m, n = op.result.shape
    zero = code.constant(0)
    if accumulator.constant == 0:
        adds = adds.like(0)
    elif tiles.is_lazy(accumulator):
        copy(tiles, accumulator, result)
    addend = result if tiles.is_lazy(accumulator) else tiles.buffers[accumulator]

    height = _STRIP if m % _STRIP == 0 else m
    a = Multiplicand(tiles, left, height)
    b = Multiplicand(tiles, right, left.shape[-1])
    product = _choose(code.machine, b, op.result.scalar, height)
    by_tables = _reads_by_tables(a, product)
    if by_tables:  # the table of columns serves all the rows
        height = m
        a = Multiplicand(tiles, left, height)
        product = replace(product, m=height)
    product = folded(product, a, by_tables)
    if _leaves_b_in_place(b, product, m):
        product = UnpackedProduct(code.machine, product.instruction, height, n, product.k)
    if product.instruction.feature:
        code.module.features.add(product.instruction.feature)
    a.reaches = extents.of_load(a)
    b.reaches = extents.of_load(b)
    extent = extents.of(op, a, b)
    outlet = None
    if epilogue and isinstance(product, PanelProduct):
        outlet = outlet_for(tiles, epilogue, trip.finishes, extent.m, extent.n, a.take)
    with code.loop(0, math.prod(batches)) as number:
        batch = [number] if batches else []
        columns = _bring_b(b, [*batch, zero, zero], product, extent)
        lookahead = Lookahead(a, b, [*batch, zero, zero], extent, product, trip)
        multiply = product.call
        if subnormals.are_lost_by(product):
            spare = tiles.pointer(a.take(height * n * product.size))
            multiply = subnormals.Repair(product, columns, extent, spare).multiply
        with code.loop(0, rounded_up(extent.m, height), height) as top:
            corner = (number * m + top) * n
            own = extent._replace(m=top.like(height) if extent.m.number else extent.m - top)
            given = DotArguments(
                a=_bring_a(a, [*batch, top, zero], product, own, by_tables),
                b=columns,
                addend=tiles.pointer(addend).at(corner, product.kind),
                adds=adds,
                c=tiles.pointer(result).at(corner, product.kind),
                extent=own,
                ahead=lookahead.during(top),
                outlet=outlet and outlet.moved(top, zero),
            )
            multiply(given)
    a.release()
    b.release()
    _explain(tiles, op, a, b, product)
    if not outlet:
        return adds.like(0)
    how = "store: done by the dot from its registers, if its rows have a stride of 1 and a mask only at the edge"
    tiles.notes.append((outlet.epilogue.store.location, how))
    return outlet.is_open


def _choose(machine: Machine, b: Multiplicand, total: Scalar, m: int) -> Product:
    k, n = b.shape[-2:]
    plain = plain_instruction(total)
    packed = _deep_product(machine, b.value.scalar, m, n, k) or BlockedProduct(machine, plain, m, n, k)
    lanes = machine.vector_bytes // total.size
    # An instruction that is only twice as fast does not repay transposing B for a few rows.
    gains_little = b.lies_by_columns and packed.instruction.factor == BF16 and not packed.instruction.on_tiles
    if packed.instruction.depth > 1 and m > (_FEW_FOR_COLUMNS if gains_little else _FEW_FOR_DEEP):
        return packed
    if b.lies_by_columns:
        # Adding up the lanes of every element of C must cost less than transposing B would.
        if m <= _FEW_FOR_COLUMNS and k % lanes == 0 and k >= m * lanes:
            return ColumnProduct(machine, plain, m, n, k, b.value.scalar)
    elif n % lanes == 0:
        streams = n >= _MANY_COLUMNS and k > _SHALLOW and b.may_stay(b.value.scalar)
        if m <= (_FEW_FOR_STREAMS if streams else _FEW_ROWS):
            return RowProduct(machine, plain, m, n, k, b.value.scalar)
    return packed


def _deep_product(machine: Machine, operand: Scalar, m: int, n: int, k: int) -> Product | None:
    for instruction in deep_instructions(machine, operand):
        if k % instruction.depth or n % machine.lanes:
            continue
        if not instruction.on_tiles:
            return BlockedProduct(machine, instruction, m, n, k)
        if (product := AmxProduct(machine, instruction, m, n, k)).is_worthwhile:
            return product
    return None


def _leaves_b_in_place(b: Multiplicand, product: Product, m: int) -> bool:
    is_plain = type(product) is BlockedProduct and product.instruction.depth == 1 and product.n % product.lanes == 0
    return is_plain and m <= _FEW_FOR_PANELS and not b.lies_by_columns and b.may_stay(product.instruction.factor)


def _repays_copying_a(product: Product) -> bool:
    """A dense copy is aligned, and its rows do not push each other out of the first cache."""
    if isinstance(product, ColumnProduct):
        return product.m > 1
    return product.n >= _MANY_COLUMNS and not isinstance(product, BlockedProduct)


def _reads_by_tables(a: Multiplicand, product: Product) -> bool:
    """For an A that would otherwise be copied. Transposing one in registers pays, unless B has few columns."""
    if not isinstance(product, BlockedProduct) or product.instruction.factor != a.value.element:
        return False
    if product.instruction.depth > 1 or a.may_stay(a.value.scalar) or not is_separable(a):
        return False
    is_strided = a.window is not None and a.window.address is not None
    return not (a.lies_by_columns and is_strided and product.n > _FEW_COLUMNS)


def _bring_a(
    a: Multiplicand, corner: Sequence[Term], product: Product, extent: NeededSides, by_tables: bool
) -> Rows | Tables:
    if by_tables:
        return as_tables(a, corner, product.read_of_a(extent))
    return as_rows(a, corner, product, extent, _repays_copying_a(product))


def _bring_b(b: Multiplicand, corner: Sequence[Term], product: Product, extent: NeededSides) -> Rows:
    if isinstance(product, UnpackedProduct):
        return b.runs(corner, product.instruction.factor, product.read_of_b(extent))
    if isinstance(product, PanelProduct):
        return as_panels(b, corner, product, extent)
    assert isinstance(product, ThinProduct)
    if isinstance(product, ColumnProduct):
        b.read_by_columns()
    return b.runs(corner, product.stored, product.read_of_b(extent))


def _explain(tiles: Tiles, op: Op, a: Multiplicand, b: Multiplicand, product: Product) -> None:
    for factor in (a, b):
        if factor.load:
            tiles.notes.append((factor.load.location, f"load: done by the dot, {factor.treatment}"))
    instruction = product.instruction
    how = f"in {instruction.total}" if instruction.depth == 1 else f"in {instruction.factor} by {instruction.name}"
    shape = f"{op.result.shape[-2]}x{product.n}x{product.k}"
    tiles.notes.append((op.location, f"dot: {shape} {how}, {product.describe()}; A {a.treatment}; B {b.treatment}"))
