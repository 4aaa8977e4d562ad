"""How much of a dot matters in a tile that hangs over the edge of its matrices.

Rows and columns need no computing if they reach only stores that mask them off. Steps along K need none if both loads
fill them with zeros. One zero factor is not enough, since the other may be an infinity.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property

from tegula.backends.cpu.code import Term
from tegula.backends.cpu.dot.operands import Multiplicand
from tegula.backends.cpu.dot.products import NeededSides
from tegula.backends.cpu.loops.schedule import NestStep, is_view
from tegula.backends.cpu.loops.slopes import ARITHMETIC
from tegula.backends.cpu.loops.tiles import Tiles
from tegula.backends.cpu.loops.windows import NestWindow, holds, is_evaluable, leading
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import OPS, effects_of

_SHORT_STORE = 8  # of a nest, where the tests would cost more than they could save
_DEEPEST = 8  # of the scalar ops that are computed early for a bound


class Extents:
    def __init__(self, tiles: Tiles, kernel: Kernel) -> None:
        self._tiles = tiles
        self._body = kernel.body

    @cached_property
    def _loops(self) -> dict[Region, Op]:
        return {op.regions[0]: op for op in self._body.walk() if op.name == "for"}

    @cached_property
    def _movable_loads(self) -> set[Op]:
        """The loads that every program makes, of arrays that none writes. Nothing but stores may stand in their way."""
        effectful = [op for op in self._body.walk() if not op.regions and effects_of(op) - {"read"}]
        loads = [op for op in self._body.walk() if op.name == "load"]
        if any(op.name != "store" for op in effectful) or any(op["volatile"] for op in loads):
            return set()
        may_alias = self._tiles.scheduler.aliasing.may_alias
        unwritten = (op for op in loads if not any(may_alias(op.operands[0], each.operands[0]) for each in effectful))
        return set(unwritten).intersection(self._body.ops)

    def of(self, dot: Op, a: Multiplicand, b: Multiplicand) -> NeededSides:
        """Each side is enough, and may be more than is needed."""
        code = self._tiles.code
        stores = self._stores(dot.result)

        def needed(axis: int) -> Term:
            if not stores:
                return code.constant(dot.result.shape[axis])
            reaches = [self._reach(store, len(store.operands[0].shape) + axis) for store in stores]
            return _greatest(reaches, dot.result.shape[axis])

        depths = [self._nonzero(a, a.sides[1]), self._nonzero(b, b.sides[0])]
        return NeededSides(needed(-2), needed(-1), _greatest(depths, a.shape[-1]))

    def of_nest(self, step: NestStep, outputs: Collection[Value]) -> list[Term]:
        """The same for a nest whose elements reach only stores. It is empty if all of the nest is needed."""
        assert step.shape
        stores = [op for op in step.ops if op.name == "store"]
        is_matrix = sum(side > 1 for side in step.shape) > 1
        if not (is_matrix and step.effectful and all(op in stores or _stays_in_place(op) for op in step.ops)):
            return []
        for value in outputs:
            later = self._stores(value)
            if not later or any(store.operands[0].shape != step.shape for store in later):
                return []
            stores += later
        sides = enumerate(step.shape) if stores else ()
        return [_greatest([self._reach(store, axis, _SHORT_STORE) for store in stores], side) for axis, side in sides]

    def of_load(self, factor: Multiplicand) -> dict[int, Term]:
        """For each of the factor's sides, from where on its load is masked off."""
        reaches = {axis: self._tiles.code.constant(factor.value.shape[axis]) for axis in factor.sides}
        if factor.load:
            reaches |= {
                axis: self._reach(factor.load, factor.axes.index(axis)) for axis in reaches if axis in factor.axes
            }
        return reaches

    def _nonzero(self, factor: Multiplicand, axis: int) -> Term:
        if factor.load and factor.load.operands[2].constant == 0:
            return factor.reaches[axis]
        return self._tiles.code.constant(factor.value.shape[axis])

    def _stores(self, result: Value) -> list[Op]:
        """The stores that the elements reach, each in its own place. It is empty if they reach anything else."""
        stores: list[Op] = []
        carriers: list[Op] = []
        reached = [result]
        for value in reached:
            for user in self._tiles.scheduler.users.get(value, ()):
                if isinstance(user, Op) and user.name == "store" and value not in user.operands[:2]:
                    stores.append(user)
                    continue
                heirs = self._heirs(value, user, carriers)
                if not heirs:
                    return []
                reached += [heir for heir in heirs if heir not in reached]
        # Inside a loop that carries the elements, a mask may let through on one trip what it hid on another.
        return [] if any(op in stores for loop in carriers for op in loop.walk()) else stores

    def _heirs(self, value: Value, user: Op | Region, carriers: list[Op]) -> list[Value]:
        """What the user makes of the value, if each element stays in its place and affects no other."""
        if isinstance(user, Region):
            loop = self._loops.get(user)
            return _carried(loop, user.results, value, carriers) if loop else []
        if user.name == "for":
            return _carried(user, user.operands[3:], value, carriers)
        if user.name == "dot":
            return [] if value in user.operands[:2] else [user.result]
        if user.name == "reshape":
            return [user.result] if is_view(user) and user.result.shape[-2:] == value.shape[-2:] else []
        return [user.result] if OPS[user.name].elementwise else []

    def _reach(self, access: Op, axis: int, short: int = 1) -> Term:
        """From where on along the axis the access is masked off, as far as its bounds show. A short side is whole."""
        tiles = self._tiles
        shape = access.operands[0].shape
        reach = tiles.code.constant(shape[axis])
        if shape[axis] <= short:
            return reach
        origin = [tiles.zero.first] * len(shape)
        for bound, wraps in NestWindow(tiles, access, [axis]).limits():
            atoms = [atom for each in (bound, *wraps) for atom in each.atoms()]
            is_plain = all(not atom.value.shape if atom.value else atom.axes == (axis,) for atom in atoms)
            if not (is_plain and bound.slope(axis) == -1 and is_evaluable(bound)):
                continue
            with self._early([atom.value for atom in atoms if atom.value]) as are_known:
                if are_known:
                    shorter = leading(tiles, [bound], origin, shape, axis).at_most(reach)
                    reach = holds(tiles, wraps, origin, shape, [axis]).select(shorter, reach)
        return reach

    @contextmanager
    def _early(self, values: list[Value]) -> Iterator[bool]:
        """Computes scalars ahead of their turn, if it can. They are forgotten again, since this may be in a loop."""
        tiles = self._tiles
        added: list[Value] = []

        def compute(value: Value, depth: int) -> bool:
            if value in tiles.scalars:
                return True
            op = value.op
            if not op or depth == _DEEPEST or not (op.name in ("constant", *ARITHMETIC) or op in self._movable_loads):
                return False
            if not all(compute(operand, depth + 1) for operand in op.operands):
                return False
            tiles.scalars[value] = tiles.compute(op, tiles.point(), ())
            added.append(value)
            return True

        yield all(compute(value, 0) for value in values)
        for value in added:
            del tiles.scalars[value]


def _stays_in_place(op: Op) -> bool:
    """Whether each element of the result affects only itself."""
    return not op["volatile"] if op.name == "load" else OPS[op.name].elementwise and not effects_of(op)


def _carried(loop: Op, given: list[Value], value: Value, carriers: list[Op]) -> list[Value]:
    """The loop's arguments and results in the places where the value is among those given."""
    carriers.append(loop)
    places = zip(given, loop.regions[0].arguments[1:], loop.results, strict=True)
    return [heir for each, *heirs in places if each is value for heir in heirs]


def _greatest(reaches: list[Term], side: int) -> Term:
    greatest, *others = reaches
    if any(reach.number == side for reach in reaches):
        return greatest.like(side)
    for reach in others:
        greatest = greatest.at_least(reach)
    return greatest
