"""Lets TMA load or store a tile of which the host knows only the argument and the rows' stride.

raising.py needs an array whose sizes the host knows, and coordinates that are shown not to wrap. Pages, experts and
sequences of many lengths have neither. Their tile is still a patch of evenly spaced rows, so the map describes only
that patch, and has one more axis that slides it over the argument, 16 bytes at a time:

    sizes (any, rows, columns), strides (16 bytes, stride, 1)

A mask that leaves `n` of the rows becomes the start `rows - n`, so that the others fall off the map's end, and the
slide makes up for that. The offset needs no proof of range: an access stays within its argument, which has under 2^31
elements, so 32-bit arithmetic gives it exactly, however it wraps on the way.

The slide may be negative, and a coordinate may not. Nor may the map start before the argument, since a box that is all
padding faults unless the map's own address is valid. So the slide is 2^30 too large, and a fourth axis takes that back:
2^30 of its strides of 2^34 - 16 bytes wrap around to -2^30 chunks.
"""

from dataclasses import dataclass

from tegula.backends.cuda.tma.raising import NotABlock, Raiser
from tegula.backends.cuda.tma.tensor_maps import LONGEST_AXIS
from tegula.ir.builder import Builder
from tegula.ir.nodes import Op, Value
from tegula.ir.ops import Block
from tegula.ir.types import I32, I64, Pointer, Shape
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.forms import materialize
from tegula.passes.analysis.polynomials import Atom, Polynomial, coordinate

_CHUNK = 16  # bytes
_BIAS = 1 << 30  # chunks


@dataclass
class Patch:
    addresses: Addresses
    argument: Value
    offset: Polynomial  # of the tile's first element
    sides: Shape
    strides: list[Polynomial]
    bounds: list[list[Polynomial]]  # for each axis. An element is accessed where none is negative

    @property
    def tile(self) -> Shape:
        return (1, 1, *self.sides)

    def block(self, builder: Builder) -> Block:
        chunk = _CHUNK // self.argument.scalar.size
        slide = builder.cast(materialize(builder, self.offset, I32), I64)
        starts = []
        for side, stride, bounds in zip(self.sides, self.strides, self.bounds, strict=True):
            loaded = builder.constant(side, I64)
            for bound in bounds:
                loaded = builder.binary("min", loaded, builder.binary("max", self._room(builder, bound), 0))
            start = builder.binary("sub", builder.like(side, loaded), loaded)
            slide = builder.binary("sub", slide, builder.binary("mul", start, materialize(builder, stride)))
            starts.append(builder.cast(start, I32))
        slide = builder.binary("add", builder.binary("shr", slide, chunk.bit_length() - 1), _BIAS)
        backwards = builder.constant(((1 << 64) // _BIAS - _CHUNK) // self.argument.scalar.size, I64)
        return Block(
            self.argument,
            [builder.constant(side) for side in (LONGEST_AXIS, LONGEST_AXIS, *self.sides)],
            [backwards, builder.constant(chunk), *(materialize(builder, stride, I32) for stride in self.strides)],
            [builder.constant(_BIAS), builder.cast(slide, I32), *starts],
        )

    def _room(self, builder: Builder, bound: Polynomial) -> Value:
        """How many elements along its axis meet the bound."""
        if not any(atom.varies for atom in bound.atoms()):
            holds = builder.compare("ge", materialize(builder, bound), 0)
            return builder.select(holds, builder.constant(LONGEST_AXIS, I64), builder.constant(0, I64))

        def at_first_element(atom: Atom) -> Polynomial | Atom | int:
            if not atom.varies:
                return atom
            if atom.value is None:
                return 0
            first = _at_origin(self.addresses.usual_form(atom.value))
            return self.addresses.opaque(materialize(builder, first, I32))

        return materialize(builder, bound.replace(at_first_element) + 1)


def _at_origin(form: Polynomial) -> Polynomial:
    return form - form.part(lambda atom: atom.varies)


def patch_of(access: Op, raiser: Raiser) -> Patch:
    addresses = raiser.addresses
    kernel = raiser.kernel
    pointer, mask, data = access.operands
    sides = pointer.shape
    chunk = _CHUNK // pointer.scalar.size
    if access.results and not data.is_zero:
        raise NotABlock("masked elements are not zero")
    if kernel.options.wide_offsets or chunk < 4 or min(sides) == 1 or len(sides) > 2:
        raise NotABlock("its array is not known to the host")
    if (given := addresses.bounds(mask)) is None:
        raise NotABlock("its mask is not a set of bounds")
    bounds = list(given)
    address = addresses.usual_form(pointer).replace(lambda atom: raiser.unwrapped(atom, access, bounds))
    slopes = [address.slope(axis) for axis in range(len(sides))]
    strides = [slope for slope in slopes if slope is not None]
    if len(strides) < len(sides):
        raise NotABlock("its addresses are not evenly spaced")
    base = address.part(lambda atom: bool(atom.value and isinstance(atom.value.element, Pointer)))
    argument = next((value for value in kernel.parameters if addresses.opaque(value) == base), None)
    if argument is None or not all(map(raiser.is_for_host, strides)):
        raise NotABlock("its base, sizes or strides are not functions of the arguments")
    if 1 not in strides or addresses.vector_width(pointer, strides.index(Polynomial.of(1)), chunk, mask) < chunk:
        raise NotABlock("its rows are not known to start and end on multiples of 16 bytes")
    span = sum((stride * side for stride, side in zip(strides, sides, strict=True)), Polynomial())
    if any(stride.constant is not None and stride.constant < 1 for stride in strides) or not addresses.fits(span, I32):
        raise NotABlock("its strides are not known to be positive and small")
    by_axis = _by_axis(bounds, sides, strides, addresses)
    if kernel.guards is not None:
        is_somewhere = ("lt", 0, ("argument", kernel.parameters.index(argument)))
        kernel.guards.setdefault(is_somewhere, f"{argument.name or 'an array'} is no null pointer")
    return Patch(addresses, argument, _at_origin(address - base), sides, strides, by_axis)


def _by_axis(
    bounds: list[Polynomial], sides: Shape, strides: list[Polynomial], addresses: Addresses
) -> list[list[Polynomial]]:
    """Each bound must fall by one with each step along one axis. One that does not vary goes to the rows."""
    found: list[list[Polynomial]] = [[] for _ in sides]
    rows = max(range(len(sides)), key=lambda axis: strides[axis] != 1)
    for bound in bounds:
        varying = bound.part(lambda atom: atom.varies)
        axes = [axis for axis, side in enumerate(sides) if _counts_along(-varying, axis, side, addresses)]
        if varying != 0 and not axes:
            raise NotABlock("its mask says more than where the array ends")
        if not all(addresses.fits(bound - varying + margin, I64) for margin in (-(1 << 32), 1 << 32)):
            raise NotABlock("its mask's bounds may wrap around")
        last = (bound + coordinate(axes[0]) - (sides[axes[0]] - 1)).constant if axes else bound.constant
        if last is None or last < 0:
            found[axes[0] if axes else rows].append(bound)
    return found


def _counts_along(form: Polynomial, axis: int, side: int, addresses: Addresses) -> bool:
    """Whether it is the coordinate, or 32-bit indices that may wrap between tiles, but never within one."""
    if form == Polynomial.of(coordinate(axis)):
        return True
    atom = next(form.atoms(), None)
    if not (atom and atom.value and form == Polynomial.of(atom) and atom.value.element == I32 and axis in atom.axes):
        return False
    own = atom.axes.index(axis)
    counts = addresses.usual_form(atom.value).part(lambda each: each.varies) == Polynomial.of(coordinate(own))
    return counts and addresses.contiguity(atom.value, own) == side
