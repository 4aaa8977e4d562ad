"""Moves tiles between registers and shared memory, with the widest instruction that the layout allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.writer import Registers, Writer, all_of, inside
from tegula.backends.cuda.layout.indices import ZERO, Digit, Index, IndexVariable, Point, moved
from tegula.backends.cuda.layout.layouts import WARP, Layout
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.ir.types import Element

_MANY_STORES = 16  # of one thread, from which NVRTC's time for them grows with their square

Reader: TypeAlias = Callable[[Point], str]
# Where in the shared tile an element of the layout lies, and under what condition it is there at all.
Placement: TypeAlias = Callable[[Point], tuple[Point, str]]


def whole(point: Point) -> tuple[Point, str]:
    return point, "true"


def shifted(point: Point, origin: Point) -> Point:
    return tuple(index + start for index, start in zip(point, origin, strict=True))


def pack(writer: Writer, element: Element, read: Reader, point: Point, axis: int, width: int) -> str:
    """A variable with `width` neighbouring elements."""
    if width == 1:
        return writer.bind("", element, read(point))
    name = writer.source.name("pack")
    writer.line(f"Pack<{c_type(element)}, {width}> {name};")
    with writer.each(width) as within:
        writer.line(f"{name}.at[{within}] = {read(moved(point, axis, within))};")
    return name


def unpack(writer: Writer, packed: str, into: Registers, point: Point, axis: int, width: int) -> None:
    with writer.each(width) as within:
        writer.line(f"{into.at(moved(point, axis, within))} = {element_of(packed, within, width)};")


def element_of(packed: str, within: Index, width: int) -> str:
    return f"{packed}.at[{within}]" if width > 1 else packed


def pack_type(element: Element, width: int) -> str:
    return f"Pack<{c_type(element)}, {width}>" if width > 1 else c_type(element)


def renumbered(visit: Index, layout: Layout, vector: tuple[int, int], fastest: Sequence[int]) -> Index:
    """The number of the vector that is visited in that place, if the lowest bits of the count step along these axes."""
    left = [math.prod(size for size, stride in factors if not stride) for factors in layout.axes]
    left[vector[0]] //= vector[1]
    weights = [math.prod(left[axis + 1 :]) for axis in range(len(left))]
    number = ZERO
    for axis in fastest:
        if left[axis] % 2 == 0:
            visit, bit = divmod(visit, 2)
            number += bit * weights[axis]
            left[axis] //= 2
            weights[axis] *= 2
    for count, weight in zip(reversed(left), reversed(weights), strict=True):
        visit, digit = divmod(visit, count)
        number += digit * weight
    return number


def _width(tile: SharedTile, layout: Layout, place: Placement) -> int:
    """The most neighbours that a thread holds, and that are aligned in the tile."""
    size = tile.element.size
    width = math.gcd(layout.run(tile.axis), 16 // size, tile.row_bytes // size)
    while place(layout.point(ZERO))[0][tile.axis] % width != ZERO:
        width //= 2
    return width


@dataclass(frozen=True)
class _Matrices:
    """`ldmatrix` and `stmatrix` move 8 rows of 16 bytes for each word of a thread. A lane addresses one row."""

    layout: Layout
    word: tuple[int, int]  # the axis along which a word's elements are neighbours, and how many they are
    transposed: bool
    fastest: tuple[int, ...] = ()  # the axes along which an instruction's words follow each other

    @staticmethod
    def fitting(tile: SharedTile, layout: Layout, place: Placement) -> "_Matrices | None":
        """If the layout is an mma's: lane l holds the (l % 4)-th word of row l / 4, as the tile lies or transposed."""
        per_word = 4 // tile.element.size
        groups = IndexVariable("group", 8)
        within = IndexVariable("within", 4)
        first, condition = place(layout.point(ZERO, ZERO))
        if not (tile.swizzled and per_word and condition == "true" and first[tile.axis] % (4 * per_word) == ZERO):
            return None
        lanes = layout.point(ZERO, Index.of(groups) * 4 + Index.of(within))
        quarters = Index((Digit(per_word, within, 1, 4),))
        if lanes[tile.axis] == quarters and layout.run(tile.axis) == per_word:
            return _Matrices(layout, (tile.axis, per_word), False)
        if per_word == 2 and lanes[tile.axis] == Index.of(groups) and quarters in lanes:
            axis = lanes.index(quarters)
            return _Matrices(layout, (axis, 2), True) if layout.run(axis) == 2 else None
        return None

    @property
    def count(self) -> int:
        """Of one instruction."""
        return math.gcd(4, self.layout.registers // self.word[1])

    @property
    def instructions(self) -> int:
        return self.layout.registers // self.word[1] // self.count

    def _number(self, instruction: Index, matrix: Index) -> Index:
        visit = instruction * self.count + matrix
        return renumbered(visit, self.layout, self.word, self.fastest) if self.fastest else visit

    def first_of(self, instruction: Index, matrix: Index) -> Point:
        return self.layout.point(self._number(instruction, matrix), vector=self.word)

    def row_of_lane(self, instruction: Index) -> Point:
        thread = self.layout.thread
        word = self._number(instruction, thread // 8 % self.count)
        warp = thread // WARP * WARP
        row = thread % 8
        if self.transposed:
            return moved(self.layout.point(word, warp + row // 2, self.word), self.word[0], row % 2)
        return self.layout.point(word, warp + row * 4, self.word)

    def call(self, writer: Writer, verb: str, words: str, address: str) -> None:
        instruction = f"{verb}.sync.aligned.m8n8.x{self.count}"
        name = f"ptx_{verb}_x{self.count}"
        if self.transposed:
            instruction += ".trans"
            name += "_transposed"
        instruction += ".shared.b16"
        numbers = range(self.count)
        if verb == "ldmatrix":
            slots = ", ".join(f"%{at}" for at in numbers)
            outputs = ", ".join(f'"=r"(words[{at}])' for at in numbers)
            statement = f'"{instruction} {{{slots}}}, [%{self.count}];" : {outputs} : "r"(address)'
        else:
            slots = ", ".join(f"%{at + 1}" for at in numbers)
            inputs = ", ".join(f'"r"(words[{at}])' for at in numbers)
            statement = f'"{instruction} [%0], {{{slots}}};" :: "r"(address), {inputs}'
        body = f'  asm volatile({statement} : "memory");'
        writer.source.define(name, f"DEVICE void {name}(u32* words, u32 address) {{\n{body}\n}}")
        writer.line(f"{name}({words}, shared_base + {address});")


def load_tile(
    writer: Writer, tile: SharedTile, into: Registers, place: Placement = whole, fastest: tuple[int, ...] = ()
) -> None:
    """`ldmatrix` fills neighbouring registers, and does so along the `fastest` axes first."""
    layout = into.layout
    if matrices := _Matrices.fitting(tile, layout, place):
        matrices = replace(matrices, fastest=fastest)
        with writer.each(matrices.instructions) as instruction:
            words = writer.source.name("words")
            writer.line(f"u32 {words}[{matrices.count}];")
            matrices.call(writer, "ldmatrix", words, tile.address(place(matrices.row_of_lane(instruction))[0]))
            with writer.each(matrices.count) as matrix:
                word = f"bit_cast<{pack_type(tile.element, matrices.word[1])}>({words}[{matrix}])"
                unpack(writer, word, into, matrices.first_of(instruction, matrix), *matrices.word)
        return
    width = _width(tile, layout, place)
    with writer.each(layout.registers // width) as vector:
        point = layout.point(vector, vector=(tile.axis, width))
        there, present = place(point)
        with writer.only_if(present):
            loaded = f"load_shared<{pack_type(tile.element, width)}>(shared + {tile.address(there)})"
            if width > 1:
                loaded = writer.bind("pack", "auto", loaded)
            unpack(writer, loaded, into, point, tile.axis, width)


def store_tile(writer: Writer, tile: SharedTile, layout: Layout, read: Reader, place: Placement = whole) -> None:
    unpadded = all(extent <= side for extent, side in zip(layout.extents, tile.shape, strict=True))
    if writer.target.has_stmatrix and unpadded and (matrices := _Matrices.fitting(tile, layout, place)):
        with writer.each(matrices.instructions) as instruction:
            words = writer.source.name("words")
            writer.line(f"u32 {words}[{matrices.count}];")
            with writer.each(matrices.count) as matrix:
                word = pack(writer, tile.element, read, matrices.first_of(instruction, matrix), *matrices.word)
                writer.line(f"{words}[{matrix}] = bit_cast<u32>({word});")
            matrices.call(writer, "stmatrix", words, tile.address(place(matrices.row_of_lane(instruction))[0]))
        return
    width = _width(tile, layout, place)
    count = layout.registers // width
    with writer.each(count) as vector:
        point = layout.point(vector, vector=(tile.axis, width))
        packed = pack(writer, tile.element, read, point, tile.axis, width)
        there, present = place(point)
        with writer.only_if(all_of(present, inside(there, tile.shape))):
            writer.line(f"store_shared(shared + {tile.address(there)}, {packed});")
        if count >= _MANY_STORES and width * tile.element.size == 16:  # narrower ones may still be merged
            writer.line("keep_stores();")
