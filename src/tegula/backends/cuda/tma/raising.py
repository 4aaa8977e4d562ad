"""Finds the strided array behind an access, so that TMA can serve it. It reasons on polynomials, not on syntax.

    load(a + rows[:, None] * stride + (k + columns)[None, :], mask=columns[None, :] < K - k)

is the block at (first row, k) of an array with strides (stride, 1), K columns, and rows without end. What is left of
the address and differs between programs, such as a batch's offset, becomes further axes.
"""

from dataclasses import dataclass

from tegula.backends.cuda.partition.dimensions import follow
from tegula.backends.cuda.schedule.dependences import reached_from
from tegula.backends.cuda.tma.tensor_maps import LONGEST_AXIS, MOST_AXES, NotOnHost, on_host
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import Block
from tegula.ir.types import I32, I64, Pointer, Scalar, Shape
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.polynomials import Atom, Polynomial, coordinate
from tegula.passes.rewriting import defined_in


class NotABlock(Exception):
    """Says why."""


@dataclass
class ArrayAxis:
    size: Polynomial | None  # None for an axis without end
    stride: Polynomial
    start: Polynomial
    coordinate: Scalar = I32  # the type that holds the start


@dataclass
class StridedArray:
    base: Polynomial
    axes: list[ArrayAxis]  # the further ones first
    tile: Shape

    @property
    def sizes(self) -> list[Polynomial]:
        return [Polynomial.of(LONGEST_AXIS) if axis.size is None else axis.size for axis in self.axes]


class Raiser:
    def __init__(self, kernel: Kernel, addresses: Addresses) -> None:
        self.kernel = kernel
        self.addresses = addresses

    def array_of(self, access: Op) -> StridedArray:
        shape = (access.results or access.operands)[-1].shape
        form = self.addresses.form
        if access.name.startswith("block"):
            block = Block.of(access.operands)
            base = form(block.base)
            axes = [
                ArrayAxis(form(size), form(stride), form(start)) for size, stride, start in zip(*block[1:], strict=True)
            ]
        else:
            base, axes = self._raise(access, shape)
        base = self._absorb(base, axes)
        array = StridedArray(base, axes, (1,) * (len(axes) - len(shape)) + shape)
        if len(axes) > MOST_AXES:
            raise NotABlock(f"it would need {len(axes)} axes, and TMA has {MOST_AXES}")
        parts = [base, *array.sizes, *(axis.stride for axis in axes)]
        if not self._known_to_host(*(atom for part in parts for atom in part.atoms())):
            raise NotABlock("its base, sizes or strides are not functions of the arguments")
        if not all(map(self.wraps_nowhere, parts)):
            raise NotABlock("its base, sizes or strides may wrap around")
        for axis, side in zip(array.axes, array.tile, strict=True):
            axis.coordinate = self._coordinate_type(axis, side)
        return array

    def _coordinate_type(self, axis: ArrayAxis, side: int) -> Scalar:
        if axis.size is None:
            # Only the 32 bits of TMA's coordinates end such an axis, and an array of 2^31 elements may go on.
            if self.addresses.fits(axis.start + side * self.kernel.options.wide_offsets, I32):
                return I32
        else:
            is_narrow = all(atom.value and atom.value.element.bits <= 32 for atom in axis.start.atoms())
            if is_narrow and self.addresses.fits(axis.start, I32):
                return I32
            if self.addresses.fits(axis.start, I64):
                return I64
        raise NotABlock("a coordinate may not fit in 32 bits")

    def wraps_nowhere(self, form: Polynomial) -> bool:
        """Whether the host, whose arithmetic does not wrap, works out the same as the kernel would."""
        pending = [atom.value for atom in form.atoms() if atom.value]
        seen = set()
        while pending:
            if (value := pending.pop()) in seen or not (op := value.op):
                continue
            seen.add(value)
            if op.name in ("add", "sub", "mul"):
                return False
            # The host gives a map for each outcome of a condition that it cannot know.
            chosen_later = op.name == "select" and self._on_device(*self.addresses.opaque(op.operands[0]).atoms())
            for operand in op.operands[chosen_later:]:
                pending += [atom.value for atom in self.addresses.form(operand).atoms() if atom.value]
        return True

    def _known_to_host(self, *atoms: Atom) -> bool:
        try:
            on_host([atom.value for atom in atoms if atom.value], self.kernel)
        except NotOnHost:
            return False
        return not any(atom.varies for atom in atoms)

    def is_for_host(self, form: Polynomial) -> bool:
        return self._known_to_host(*form.atoms()) and self.wraps_nowhere(form)

    def _on_device(self, atom: Atom) -> bool:
        return not self._known_to_host(atom)

    def _absorb(self, base: Polynomial, axes: list[ArrayAxis]) -> Polynomial:
        """Moves the part of the base that the host cannot know into coordinates, and returns the rest."""
        moving = base.part(lambda atom: self._on_device(atom) and not _is_pointer(atom))
        endless = [axis for axis in axes if axis.size is None and len(axis.stride.terms) == 1]
        for atoms, count in moving.terms.items():
            term = Polynomial([(atoms, count)])
            stride = Polynomial([(tuple(atom for atom in atoms if not self._on_device(atom)), count)])
            fitting = [axis for axis in endless if term.divide(axis.stride)[1] == 0]
            # Coordinates have 32 bits, so one must not take in a size or a stride.
            fitting = [axis for axis in fitting if stride.divide(axis.stride)[0].constant is not None]
            if not fitting:
                fitting = [ArrayAxis(None, stride, Polynomial())]
                axes.insert(0, fitting[0])
                endless += fitting
            home = max(fitting, key=lambda axis: abs(*axis.stride.terms.values()))
            home.start += term.divide(home.stride)[0]
        if not all(self.addresses.is_nonnegative(axis.start) for axis in endless):
            raise NotABlock("a coordinate may be negative")
        return base - moving

    def _raise(self, access: Op, shape: Shape) -> tuple[Polynomial, list[ArrayAxis]]:
        pointer, mask, data = access.operands
        if access.results and not data.is_zero:
            raise NotABlock("masked elements are not zero")
        if (given := self.addresses.bounds(mask)) is None:
            raise NotABlock("its mask is not a set of bounds")
        for form in (self.addresses.form(pointer), *given):
            if any(atom.varies and self.addresses.before_wrapping(atom) for atom in form.atoms()):
                raise NotABlock("its indices may wrap around, for all that the arguments and the grid show")
        bounds = list(given)
        address = self.addresses.form(pointer).replace(lambda atom: self.unwrapped(atom, access, bounds))
        axes = []
        for number in range(len(shape)):
            along = Polynomial.of(coordinate(number))
            stride, address = address.divide(along)
            axis = ArrayAxis(None, stride, Polynomial())
            for bound in dict.fromkeys(bounds):
                # size - 1 - (start + coordinate) >= 0
                room = bound + along + 1
                if not any(atom.varies for atom in room.atoms()) and axis.size is None:
                    axis.start = -room.part(self._on_device)
                    axis.size = room + axis.start
                    bounds = [other for other in bounds if other != bound]
            lower = axis.start + along
            if lower not in bounds and not self.addresses.is_nonnegative(axis.start):
                raise NotABlock("a coordinate may be negative")
            bounds = [other for other in bounds if other != lower or axis.size is None]
            address -= stride * axis.start
            axes.append(axis)
        if any(not self.addresses.is_nonnegative(bound) for bound in bounds):
            raise NotABlock("its mask says more than where the array ends")
        if any(atom.varies for part in (address, *(axis.stride for axis in axes)) for atom in part.atoms()):
            raise NotABlock("its addresses are not evenly spaced")
        return address, axes

    def unwrapped(self, atom: Atom, load: Op, bounds: list[Polynomial]) -> Polynomial | Atom:
        """Takes `index % size` for `index`, with a bound, where nothing is ever stored from the rows that wrap."""
        value = atom.value
        while value and (hint := value.made_by("hint")):
            value = hint.operands[0]
        along = [axis for axis in atom.axes if axis >= 0]
        if not (value and (wrap := value.made_by("rem")) and len(along) == 1 and load.results):
            return atom
        index, size = (self.addresses.form(operand) for operand in wrap.operands)
        start = index - coordinate(atom.axes.index(along[0]))
        uniform = not any(each.varies for part in (start, size) for each in part.atoms())
        if not (uniform and self.addresses.is_nonnegative(start)):
            return atom
        if not self._unseen(load.result, along[0], size - start - 1):
            raise NotABlock("its rows wrap around, and those that do may be stored")
        bounds.append(size - start - 1 - coordinate(along[0]))
        return start + coordinate(along[0])

    def _unseen(self, tile: Value, axis: int, last: Polynomial) -> bool:
        """Whether positions past `last` along the tile's axis reach no address and no store that is not masked."""
        dimension = follow(self.kernel, tile, axis)
        reached = reached_from(tile, self.kernel.body)
        for op, operands in dimension.uses.items():
            if op.name in ("load", "store") and op.operands[0] in reached:
                return False
            if op.name == "load" and op.operands[1] in reached:
                return False
            if op.name in ("block_store", "atomic"):
                return False
            if op.name == "store" and not self._masks(op, operands[0][1], last):
                return False
        stores = [op for op in dimension.uses if op.name == "store"]
        # A scalar that a loop changes would mean one thing at the load and another at the store.
        loops = [op for op in self.kernel.body.walk() if op.name in ("for", "while")]
        carrying = [loop for loop in loops if any(value in dimension.tiles for value in loop.results)]
        varying = {value for loop in carrying for value in defined_in(loop)}
        return dimension.independent and bool(stores) and varying.isdisjoint(atom.value for atom in last.atoms())

    def _masks(self, store: Op, axis: int, last: Polynomial) -> bool:
        return last - coordinate(axis) in (self.addresses.bounds(store.operands[1]) or [])


def _is_pointer(atom: Atom) -> bool:
    return bool(atom.value and isinstance(atom.value.element, Pointer))
