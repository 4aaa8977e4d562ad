"""Chooses a dot's micro-kernel from its shape, its types and the way in which its factors lie."""

from dataclasses import replace
from typing import NamedTuple

from tegula.backends.cpu.dot.amx import AmxProduct
from tegula.backends.cpu.dot.blocked import BlockedProduct, UnpackedProduct
from tegula.backends.cpu.dot.folded import folded
from tegula.backends.cpu.dot.instructions import deep_instructions, plain_instruction
from tegula.backends.cpu.dot.operands import Multiplicand
from tegula.backends.cpu.dot.products import Product
from tegula.backends.cpu.dot.tables import is_separable
from tegula.backends.cpu.dot.thin import ColumnProduct, RowProduct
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
_FEW_FOR_TRANSPOSING = 64  # columns, which use an element of A too few times to repay it
_MANY_COLUMNS = 128
_SHALLOW = 16  # rows of B, whose packed copy stays in the first cache


class Selection(NamedTuple):
    a: Multiplicand
    b: Multiplicand
    product: Product  # for one strip of A
    by_tables: bool


def select(tiles: Tiles, dot: Op) -> Selection:
    left, right, _ = dot.operands
    machine = tiles.code.machine
    m = dot.result.shape[-2]
    height = _STRIP if m % _STRIP == 0 else m
    a = Multiplicand(tiles, left, height)
    b = Multiplicand(tiles, right, left.shape[-1])
    product = _choose(machine, b, dot.result.scalar, height)
    by_tables = _reads_by_tables(a, product)
    if by_tables:  # the table of columns serves all the rows
        a = Multiplicand(tiles, left, m)
        product = replace(product, m=m)
    if by_tables or not leaves_a_by_columns(a, product):
        product = folded(product, a, by_tables)
    if _leaves_b_in_place(b, product, m):
        product = UnpackedProduct(machine, product.instruction, m, product.n, product.k)
    return Selection(a, b, product, by_tables)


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


def _is_unfolded(product: Product) -> bool:
    """Whether each lane of a vector register takes one product at a step."""
    return type(product) in (BlockedProduct, UnpackedProduct) and product.instruction.depth == 1


def leaves_a_by_columns(a: Multiplicand, product: Product) -> bool:
    return a.lies_by_columns and _is_unfolded(product) and product.n <= _FEW_FOR_TRANSPOSING


def _leaves_b_in_place(b: Multiplicand, product: Product, m: int) -> bool:
    has_rows = not b.lies_by_columns and b.may_stay(product.instruction.factor)
    return has_rows and _is_unfolded(product) and product.n % product.lanes == 0 and m <= _FEW_FOR_PANELS


def repays_copying_a(product: Product) -> bool:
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
