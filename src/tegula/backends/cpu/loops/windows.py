"""Turns what the address analysis knows about an access into scalar code: where it starts, and where it is plain.

An access is *plain* where its mask is true and its addresses are linear. Both are bounds on coordinates, since
`rows % M` is `rows` wherever 0 <= rows < M, and a sum of loaded values is its polynomial wherever its type holds that.
A test of those bounds at run time picks the loop that needs no mask.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.loops.tiles import Coordinate, Tiles
from tegula.ir.nodes import Op, Value
from tegula.ir.types import I32, MOST_ELEMENTS, Pointer, Shape
from tegula.passes.analysis.forms import INDICES, source_axes
from tegula.passes.analysis.polynomials import Atom, Polynomial

_MOST_BITS = 128


class NestWindow:
    """An access in the coordinates of a nest, which has axis `axes[i]` for the access's axis i.

    It is linear in the axes given as `along`, at least. What cannot be made so is None.
    """

    def __init__(
        self,
        tiles: Tiles,
        op: Op,
        along: Sequence[int],
        axes: Sequence[int] | None = None,
        unwraps_constants: bool = True,
        skips_rows: bool = False,
    ) -> None:
        """With `skips_rows`, irregular masks of whole rows are left out of `bounds`, and are in `row_masks`."""
        self.tiles = tiles
        self.op = op
        self.along = along
        self._unwraps_constants = unwraps_constants
        pointer, mask = op.operands[:2]
        self.axes = range(len(pointer.shape)) if axes is None else axes
        self.has_remainders = False  # which wrap at every edge, where a type's limits seldom do
        self.wraps: list[Polynomial] = []  # the bounds within which `address` is right
        address = self._linear(tiles.addresses.form(pointer).renamed(self.axes), self.wraps)
        self.has_atoms = self._usable(address, pointer)
        # Without them, a lazy pointer can still be computed for the start of each row, but the strides need theirs.
        strides = [address.slope(axis) for axis in along]
        has_strides = all(stride is not None and self._usable(stride, pointer) for stride in strides)
        is_known = self.has_atoms or (has_strides and tiles.is_lazy(pointer))
        self.address = address if is_known and all(self._usable(each, pointer) for each in self.wraps) else None
        self._parts = list(self._conjuncts(mask, self.axes))
        self.row_masks = [part for part in self._parts if skips_rows and self._is_irregular_row_mask(*part)]

    @cached_property
    def bounds(self) -> list[Polynomial] | None:
        """Within these, the mask is true in the rows that `row_masks` show."""
        whole = None if self.row_masks else self._linear_bounds(self.op.operands[1], self.axes)
        if whole is not None:
            return whole
        return self._bounds_of([part for part in self._parts if part not in self.row_masks])

    def _is_irregular_row_mask(self, part: Value, axes: Sequence[int]) -> bool:
        """Bounds on coordinates are false only at an edge, but other masks may hide any row."""
        if set(axes) & set(self.along):
            return False
        bounds = self.tiles.addresses.bounds(part)
        return bounds is None or any(atom.value and atom.varies for bound in bounds for atom in bound.atoms())

    def _bounds_of(self, parts: Sequence[tuple[Value, Sequence[int]]]) -> list[Polynomial] | None:
        bounds: list[Polynomial] = []
        for part, axes in parts:
            found = self._linear_bounds(part, axes)
            if found is None:  # it may still be the same all along the window, as a gathered row's mask is
                found = self._if_usable([self.tiles.addresses.opaque(part).renamed(axes) - 1])
            if found is None:
                return None
            bounds += found
        return bounds

    def _linear_bounds(self, part: Value, axes: Sequence[int]) -> list[Polynomial] | None:
        if (found := self.tiles.addresses.bounds(part)) is None:
            return None
        wraps: list[Polynomial] = []
        bounds = [self._linear(bound.renamed(axes), wraps) for bound in found]
        return self._if_usable(bounds + wraps)

    def _if_usable(self, bounds: list[Polynomial]) -> list[Polynomial] | None:
        mask = self.op.operands[1]
        return bounds if all(self._usable(each, mask) and is_evaluable(each) for each in bounds) else None

    def _conjuncts(self, mask: Value, axes: Sequence[int]) -> Iterator[tuple[Value, Sequence[int]]]:
        """Masks that are all true exactly where this one is, each with the window's axis for each of its own."""
        op = mask.op if self.tiles.is_lazy(mask) and set(axes) & set(self.along) else None
        if op and op.name == "and":
            for part in op.operands:
                yield from self._conjuncts(part, axes)
        elif op and op.name in ("broadcast", "reshape", "transpose"):
            moved = [axes[axis] if axis >= 0 else -1 for axis in source_axes(op) or ()]
            yield from self._conjuncts(op.operands[0], moved)
        else:
            yield mask, axes

    def limits(self) -> Iterator[tuple[Polynomial, list[Polynomial]]]:
        """Bounds outside which the mask is false. Each is that only if the further bounds beside it hold throughout."""
        for part, axes in self._parts:
            for bound in self.tiles.addresses.bounds(part) or ():
                wraps: list[Polynomial] = []
                yield self._linear(bound.renamed(axes), wraps), wraps

    def _usable(self, form: Polynomial, source: Value) -> bool:
        # The tiles that a lazy tile is made from are kept for as long as it is. Any other may be gone.
        scheduler = self.tiles.scheduler
        needed = scheduler.sources(atom.value for atom in form.atoms() if atom.value)
        present = all(value in scheduler.leaves.get(source, ()) for value in needed if value.shape)
        return present and all(form.slope(axis) is not None for axis in self.along)

    def _linear(self, form: Polynomial, wraps: list[Polynomial]) -> Polynomial:
        """The same without what wraps along the window. It adds the bounds within which the two are equal."""
        return form.replace(lambda atom: self._unwrapped(atom, wraps))

    def _unwrapped(self, atom: Atom, wraps: list[Polynomial]) -> Polynomial | Atom:
        if not (atom.value and atom.value.element in INDICES and set(atom.axes) & set(self.along)):
            return atom
        addresses = self.tiles.addresses
        added: list[Polynomial] = []
        if (ideal := addresses.before_wrapping(atom)) is not None:
            source = self._linear(ideal, added)
            least, most = atom.value.scalar.limits
            added += [source - least, -source + most]
        elif (op := atom.value.made_by("rem")) and (self._unwraps_constants or op.operands[1].constant is None):
            source, divisor = (self._linear(addresses.form(each).renamed(atom.axes), added) for each in op.operands)
            if any(each.value and each.value.shape for form in (source, divisor) for each in form.atoms()):
                return atom
            added += [source, divisor - 1 - source]
            self.has_remainders = True
        else:
            return atom
        if any(bound.slope(axis) is None or not is_evaluable(bound) for bound in added for axis in self.along):
            return atom
        wraps += added
        return source

    def stride(self, axis: int) -> Polynomial | None:
        return None if self.address is None else self.address.slope(axis)

    def advance(self, loop: Op) -> Polynomial | None:
        """How far the addresses move with each iteration of a `for` around the access, if they move evenly."""
        moves = self.tiles.addresses.advance(self.op.operands[0], loop)
        if moves is None or moves == 0:
            return None
        return None if any(atom.varies or (atom.value and atom.value.shape) for atom in moves.atoms()) else moves

    def element(self, value: Value, axes: Sequence[int], index: Sequence[Term]) -> Term:
        own = tuple(Coordinate(index[axis]) if axis >= 0 else self.tiles.zero for axis in axes)
        return self.tiles.get(value, self.tiles.point(), own)

    def pointer(self, index: Sequence[Term], moved: Polynomial | int = 0) -> Term:
        assert self.address is not None
        if not self.has_atoms:
            assert moved == 0
            return self.element(self.op.operands[0], self.axes, index).view("ptr")
        base = self.address.part(lambda atom: bool(atom.value and isinstance(atom.value.element, Pointer)))
        offset = evaluate(self.tiles, self.address - base + moved, index) * self.op.operands[0].scalar.size
        return evaluate(self.tiles, base, index).view("ptr").at(offset)


def evaluate(tiles: Tiles, form: Polynomial, index: Sequence[Term] = (), kind: str = "i64") -> Term:
    point = tiles.point()
    total = tiles.code.constant(0, kind)
    # What does not change from row to row comes first, so that it can leave the loops.
    for monomial, coefficient in sorted(form.terms.items(), key=lambda term: any(atom.varies for atom in term[0])):
        product = tiles.code.constant(coefficient, kind)
        for atom in reversed(monomial):
            if atom.value is None:
                product *= _widened(index[atom.axes[0]], kind, signed=True)
            else:
                own = tuple(Coordinate(index[axis]) if axis >= 0 else tiles.zero for axis in atom.axes)
                product *= _widened(tiles.get(atom.value, point, own), kind, atom.value.element.is_signed)
        total += product
    return total


def _widened(factor: Term, kind: str, signed: bool) -> Term:
    wide = factor.resize(kind, signed)
    # LLVM's loop passes would work a quotient out again in 128 bits, by a library call.
    return wide.hidden() if kind == "i128" else wide


def _bits_for(bound: Polynomial) -> int:
    """That hold it, whatever its atoms are. An address may wrap as the machine's does, but a bound's sign must not."""

    def magnitude(atom: Atom) -> int:
        if not atom.value:
            return MOST_ELEMENTS
        element = atom.value.element
        return 1 << (element.bits - element.is_signed)

    largest = sum(abs(count) * math.prod(map(magnitude, atoms)) for atoms, count in bound.terms.items())
    return largest.bit_length() + 1


def is_evaluable(bound: Polynomial) -> bool:
    return _bits_for(bound) <= _MOST_BITS


def _kind_for(bound: Polynomial) -> str:
    return "i64" if _bits_for(bound) <= 64 else "i128"


def holds(
    tiles: Tiles, bounds: Sequence[Polynomial], index: Sequence[Term], shape: Sequence[Term | int], axes: Sequence[int]
) -> Term:
    """Whether the bounds hold all along the axes, from `index` on."""
    result = tiles.true
    for bound in dict.fromkeys(bounds):
        kind = _kind_for(bound)
        least = evaluate(tiles, bound, index, kind)
        for axis in axes:
            side = shape[axis]
            steps = (side - 1).resize(kind) if isinstance(side, Term) else side - 1
            growth = evaluate(tiles, bound.slope(axis) or Polynomial(), kind=kind) * steps
            least += growth.at_most(0)
        result &= least >= 0
    return result


def leading(tiles: Tiles, bounds: Sequence[Polynomial], index: Sequence[Term], shape: Shape, axis: int) -> Term:
    """How many elements at the start of a row are within the bounds, or some fewer."""
    count = tiles.code.constant(shape[axis])
    for bound in dict.fromkeys(bounds):
        fall = -((bound.slope(axis) or Polynomial()).constant or 0)
        if 0 < fall <= I32.limits[1]:
            room = evaluate(tiles, bound, index, _kind_for(bound))
            room = room.at_least(-1).at_most(shape[axis] * fall).resize("i64")
            count = count.at_most((room + fall) // fall)
        else:
            count = holds(tiles, [bound], index, shape, [axis]).select(count, 0)
    return count
