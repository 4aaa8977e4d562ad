"""Brings a dot's factors to its micro-kernel, and calls that for each strip of A's rows."""

import math
from collections.abc import Sequence

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.dot import subnormals
from tegula.backends.cpu.dot.blocked import UnpackedProduct
from tegula.backends.cpu.dot.epilogues import Epilogue
from tegula.backends.cpu.dot.extents import Extents
from tegula.backends.cpu.dot.lookahead import Lookahead, Trip
from tegula.backends.cpu.dot.operands import Multiplicand
from tegula.backends.cpu.dot.outlets import outlet_for
from tegula.backends.cpu.dot.packing import as_panels, as_rows
from tegula.backends.cpu.dot.products import Columns, DotArguments, NeededSides, PanelProduct, Product, Rows, Tables
from tegula.backends.cpu.dot.selection import leaves_a_by_columns, repays_copying_a, select
from tegula.backends.cpu.dot.tables import as_tables
from tegula.backends.cpu.dot.thin import ColumnProduct, ThinProduct
from tegula.backends.cpu.loops.copies import copy
from tegula.backends.cpu.loops.scratch import ScratchArray
from tegula.backends.cpu.loops.sweeps import rounded_up
from tegula.backends.cpu.loops.tiles import Tiles
from tegula.ir.nodes import Op


def dot(tiles: Tiles, op: Op, result: ScratchArray, trip: Trip, extents: Extents, epilogue: Epilogue | None) -> Term:
    """It gives whether it has run the epilogue, in which case the result is not written."""
    adds = trip.adds
    code = tiles.code
    accumulator = op.operands[2]
    *batches, m, n = op.result.shape
    zero = code.constant(0)
    if accumulator.constant == 0:
        adds = adds.like(0)
    elif tiles.is_lazy(accumulator):
        copy(tiles, accumulator, result)
    addend = result if tiles.is_lazy(accumulator) else tiles.buffers[accumulator]

    a, b, product, by_tables = select(tiles, op)
    height = product.m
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


def _bring_a(
    a: Multiplicand, corner: Sequence[Term], product: Product, extent: NeededSides, by_tables: bool
) -> Rows | Columns | Tables:
    if by_tables:
        return as_tables(a, corner, product.read_of_a(extent))
    if leaves_a_by_columns(a, product):
        a.read_by_columns()
        return Columns(*a.runs(corner, product.instruction.factor, product.read_of_a(extent)))
    return as_rows(a, corner, product, extent, repays_copying_a(product))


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
