"""Turns what the address analysis knows about an access into scalar code: where it starts, and where it is plain.

An access is *plain* where its mask is true and its addresses are linear. Both are bounds on coordinates, since
`rows % M` is `rows` wherever 0 <= rows < M. A test of those bounds at run time picks the loop that needs no mask.
"""

from collections.abc import Iterator, Sequence

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.tiles import Coordinate, Tiles
from tegula.ir.nodes import Op, Value
from tegula.ir.types import I32, I64, Pointer, Shape
from tegula.passes.polynomials import Atom, Polynomial


class Window:
    """An access in the coordinates of a nest, which has axis `axes[i]` for the access's axis i.

    It is linear in the axes given as `along`, at least. What cannot be made so is None.
    """

    def __init__(self, tiles: Tiles, op: Op, along: Sequence[int], axes: Sequence[int] | None = None) -> None:
        self.tiles, self.op, self.along = tiles, op, along
        pointer, mask = op.operands[:2]
        self.axes = range(len(pointer.shape)) if axes is None else axes
        self.wraps: list[Polynomial] = []  # the bounds within which `address` is right
        address = tiles.addresses.form(pointer).renamed(self.axes).replace(self._unwrapped)
        self.address = address if self._usable(address, pointer) else None
        found = tiles.addresses.bounds(mask)
        bounds = [bound.renamed(self.axes) for bound in found or ()]
        self.bounds = bounds if found is not None and all(self._usable(each, mask) for each in bounds) else None

    def _usable(self, form: Polynomial, source: Value) -> bool:
        # The tiles that a lazy tile is made from are kept for as long as it is. Any other may be gone.
        scheduler = self.tiles.scheduler
        needed = scheduler.sources(atom.value for atom in form.atoms() if atom.value)
        present = all(value in scheduler.leaves.get(source, ()) for value in needed if value.shape)
        return present and all(form.slope(axis) is not None for axis in self.along)

    def _unwrapped(self, atom: Atom) -> Polynomial | Atom:
        op = atom.value.made_by("rem", "hint") if atom.value else None
        if not op or op.result.element not in (I32, I64) or not set(atom.axes) & set(self.along):
            return atom
        forms = (self.tiles.addresses.form(value).renamed(atom.axes) for value in op.operands)
        source, *divisor = (form.replace(self._unwrapped) for form in forms)
        if any(each.value and each.value.shape for form in (source, *divisor) for each in form.atoms()):
            return atom
        wraps = [source, divisor[0] - 1 - source] if divisor else []
        if any(wrap.slope(axis) is None for wrap in wraps for axis in self.along):
            return atom
        self.wraps += wraps
        return source

    def stride(self, axis: int) -> Polynomial | None:
        return None if self.address is None else self.address.slope(axis)

    def advance(self, loop: Op) -> Polynomial | None:
        """How far the addresses move with each iteration of a `for` around the access, if they move evenly."""
        moves = self.tiles.addresses.advance(self.op.operands[0], loop)
        if moves is None or moves == 0:
            return None
        return None if any(atom.varies or (atom.value and atom.value.shape) for atom in moves.atoms()) else moves

    def pointer(self, index: Sequence[Term], moved: Polynomial | int = 0) -> Term:
        assert self.address is not None
        base = self.address.part(lambda atom: bool(atom.value and isinstance(atom.value.element, Pointer)))
        offset = evaluate(self.tiles, self.address - base + moved, index) * self.op.operands[0].scalar.size
        return evaluate(self.tiles, base, index).view("ptr").at(offset)


def evaluate(tiles: Tiles, form: Polynomial, index: Sequence[Term] = ()) -> Term:
    point, total = tiles.point(), tiles.code.constant(0)
    # What does not change from row to row comes first, so that it can leave the loops.
    for monomial, coefficient in sorted(form.terms.items(), key=lambda term: any(atom.varies for atom in term[0])):
        product = tiles.code.constant(coefficient)
        for atom in reversed(monomial):
            if atom.value is None:
                product *= index[atom.axes[0]]
            else:
                own = tuple(Coordinate(index[axis]) if axis >= 0 else tiles.zero for axis in atom.axes)
                product *= tiles.get(atom.value, point, own).resize("i64", atom.value.element.is_signed)
        total += product
    return total


def _least(tiles: Tiles, bound: Polynomial, index: Sequence[Term], shape: Shape, axes: Sequence[int]) -> Iterator[Term]:
    yield evaluate(tiles, bound, index)
    for axis in axes:
        yield (evaluate(tiles, bound.slope(axis) or Polynomial()) * (shape[axis] - 1)).at_most(0)


def holds(tiles: Tiles, bounds: Sequence[Polynomial], index: Sequence[Term], shape: Shape, axes: Sequence[int]) -> Term:
    """Whether the bounds hold all along the axes, from `index` on."""
    result = tiles.true
    for bound in bounds:
        result &= sum(_least(tiles, bound, index, shape, axes), tiles.code.constant(0)) >= 0
    return result


def leading(tiles: Tiles, bounds: Sequence[Polynomial], index: Sequence[Term], shape: Shape, axis: int) -> Term:
    """How many elements at the start of a row are within the bounds, or some fewer."""
    count = tiles.code.constant(shape[axis])
    for bound in dict.fromkeys(bounds):
        fall = -((bound.slope(axis) or Polynomial()).constant or 0)
        if fall > 0:
            count = count.at_most((evaluate(tiles, bound, index) + fall).at_least(0) // fall)
        else:
            count = holds(tiles, [bound], index, shape, [axis]).select(count, 0)
    return count
