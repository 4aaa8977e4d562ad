"""Brings a factor into the form that a micro-kernel reads: A as rows of words, and B as panels of words.

Runs along K are words already. Runs across K are interleaved, as many at a time as a word is deep:

    k = 0    a b c d
    k = 1    e f g h        ae bf cg dh

Words that then lie the wrong way round are transposed in registers, a square at a time.
"""

import math
from collections.abc import Sequence

from tegula.backends.cpu.code import Term, joined
from tegula.backends.cpu.dot.instructions import Instruction
from tegula.backends.cpu.dot.operands import Layout, Multiplicand
from tegula.backends.cpu.dot.products import NeededSides, PanelProduct, Product, Rows, covering
from tegula.backends.cpu.elements.conversions import cast, kind_of
from tegula.backends.cpu.loops.transposition import LEAST_SQUARE, transpose_square


def _square_side(product: Product, side: int) -> int:
    """The squares that cover K and another side. It is 0 if they are too small to be worth transposing."""
    square = math.gcd(product.lanes, product.words, side)
    return square if square >= max(min(LEAST_SQUARE, product.lanes), 2) else 0


def _in_squares(read: Sequence[Term], factor: Multiplicand, sides: Sequence[int]) -> list[Term]:
    """`sides` are a square's, in elements."""
    return [covering(*each) for each in zip(read, sides, factor.shape[-2:], strict=False)]


def as_rows(a: Multiplicand, corner: Sequence[Term], product: Product, extent: NeededSides, dense: bool) -> Rows:
    """`dense` asks for a copy even of what could be read in place in global memory."""
    instruction = product.instruction
    square = _square_side(product, product.m)
    read = product.read_of_a(extent)
    if not (a.lies_by_columns and square):
        if dense and a.load:
            return a.copy(corner, instruction.factor, read=read)
        return a.runs(corner, instruction.factor, read, apart=product.crowds_the_cache)
    a.read_by_columns()
    read = _in_squares(read, a, (square, square * instruction.depth))
    size = product.m * product.words * product.size
    if instruction.depth == 1:
        columns = a.runs(corner, instruction.factor, read)
    else:
        columns = Rows(a.tiles.pointer(a.take(size)), corner[0].like(product.m * product.size))
        _interleave(a, corner, read, instruction, columns.first, lambda word, row: word * product.m + row, square)
    rows = a.tiles.pointer(a.take(size))
    shape = (read[0], read[1] // instruction.depth) if read else (product.m, product.words)
    _transpose(columns, rows, shape, lambda row, word: row * product.words + word, product.words, instruction, square)
    a.treatment = "transposed in registers"
    return Rows(rows, corner[0].like(product.words * product.size))


def as_panels(b: Multiplicand, corner: Sequence[Term], product: PanelProduct, extent: NeededSides) -> Rows:
    instruction = product.instruction
    buffer = b.take(product.packed_bytes)
    panels = b.tiles.pointer(buffer)
    square = _square_side(product, product.n)
    is_whole = product.n % product.panel == 0 and product.panel.bit_count() == 1
    lanes = product.panel if is_whole else product.lanes
    read = product.read_of_b(extent)
    if b.lies_by_columns and square:
        b.read_by_columns()
        read = _in_squares(read, b, (square * instruction.depth, square))
        columns = b.runs(corner, instruction.factor, read)
        shape = (read[0] // instruction.depth, read[1]) if read else (product.words, product.n)
        _transpose(columns, panels, shape, product.packed, product.panel, instruction, square)
    elif instruction.depth > 1:
        _interleave(b, corner, read, instruction, panels, product.packed, lanes)
    else:
        b.fill(buffer, corner, instruction.factor, product.packed, lanes, read)
    packed = Rows(panels, corner[0].like(product.panel * product.size))
    product.rearrange(packed, extent)
    b.treatment = "transposed in registers into panels" if b.is_read_by_columns else "packed into panels"
    return packed


def _interleave(
    factor: Multiplicand, corner: Sequence[Term], read: Sequence[Term], instruction: Instruction, result: Term,
    layout: Layout, lanes: int,
) -> None:  # fmt: skip
    """Makes words from runs that lie across K. The layout takes a word's place along K, and its place in the run."""
    code = result.code
    stored = factor.value.scalar
    depth = instruction.depth
    runs = factor.runs(corner, stored, read)
    sides = dict(zip(factor.sides, read or map(code.constant, factor.shape[-2:]), strict=True))
    length = sides[factor.along]
    with code.loop(0, sides[factor.across] // depth) as word:
        starts = [runs.at(word * depth + step) for step in range(depth)]
        whole = length & -lanes if length.number is None else length
        spans = [(length.like(0), whole, lanes)]
        if whole is not length and lanes > code.machine.lanes:
            spans.append((whole, length, code.machine.lanes))
        for first, stop, count in spans:
            order = [step * count + lane for lane in range(count) for step in range(depth)]
            with code.loop(first, stop, count) as place:
                parts = [code.load(start.at(place * stored.size), kind_of(stored), count) for start in starts]
                words = cast(joined(parts).shuffle(order), stored, instruction.factor)
                code.store(words, result.at(layout(word, place), instruction.word))


def _transpose(
    columns: Rows, result: Term, shape: Sequence[Term | int], layout: Layout, stride: int, instruction: Instruction,
    side: int,
) -> None:  # fmt: skip
    """Writes a matrix of words from its columns. Within a square, the result's rows are `stride` words apart."""
    code = result.code
    kind = instruction.word
    with code.loop(0, shape[1], side) as column, code.loop(0, shape[0], side) as row:
        source = columns.at(column).at(row, kind)
        transpose_square(source, columns.stride, result.at(layout(row, column), kind), stride, kind, side)
