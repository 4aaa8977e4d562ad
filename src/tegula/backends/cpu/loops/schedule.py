"""Decides which ops share a loop nest, and so which tiles ever reach memory.

A tile is one of three kinds. A *lazy* tile, such as a view or the arithmetic of an address, is computed by each user
for the elements it needs. A *fused* tile lives in registers inside one nest. Any other is *stored* in scratch memory.
Each op goes as late as it can, into the nest of its first user. A softmax becomes three nests, storing x and e:

    x = load, max(x)   |   e = exp(x - top), sum(e)   |   store(e / total)
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tegula.backends.cpu.loops.slopes import ARITHMETIC, Slopes, is_exact
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import OPS, effects_of
from tegula.ir.types import I1, Shape
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.aliasing import Aliasing, is_access, writes
from tegula.passes.analysis.forms import source_axes

_DEEPEST = 24  # of lazy ops within each other. A longer chain, such as a hash, is cheaper to keep.
_SHORTEST_VECTOR = 4
_NESTED = ("load", "store", "atomic", "compare_exchange", "reduce", "gather", "reshape", "assert")
_OVERHANGING = ("dot", "slice", "concat")  # whose vectors may reach past a tile's end, whatever its shape


@dataclass(eq=False)
class NestStep:
    ops: list[Op]
    shape: Shape | None  # what a nest runs over. None for an op that stands alone, as every scalar one does.
    # The axis along which its accesses are consecutive. Scratch memory is cheaper to stride than global memory.
    axis: int | None = None
    # What the step reads, and whether each element is read only where the same element of a result is made.
    reads: dict[Value, bool] = field(default_factory=dict)
    effectful: list[Op] = field(default_factory=list)

    def updated(self) -> set[Value]:
        """The pointers through which it both loads and stores."""
        loaded = {op.operands[0] for op in self.ops if op.name == "load"}
        return loaded.intersection(op.operands[0] for op in self.ops if op.name == "store")


def is_view(op: Op) -> bool:
    return op.name == "slice" or (op.name in ("broadcast", "reshape", "transpose") and source_axes(op) is not None)


def feeding(operand: Value) -> list[Op]:
    """The chain of casts and renamings of axes that ends in the operand, last first, and the op that starts it."""
    chain = []
    while op := operand.op:
        chain.append(op)
        if not (op.name == "cast" or (op.name in ("reshape", "transpose") and is_view(op))):
            break
        operand = op.operands[0]
    return chain


class Scheduler:
    def __init__(self, kernel: Kernel, addresses: Addresses, lanes: int) -> None:
        self.aliasing = Aliasing(kernel)
        self.users = users_of(kernel.body)
        self._addresses = addresses
        self._lanes = lanes
        self.leaves: dict[Value, tuple[Value, ...]] = {}  # of each lazy tile: the other values that it is made from
        deferred = set(_deferred(kernel, self.users))
        depths: dict[Value, int] = {}
        shared_masks = _shared_masks(kernel)
        for op in kernel.body.walk():
            if len(op.results) == 1 and op.result.shape:
                depth = max((depths.get(value, _DEEPEST) for value in op.operands), default=0) + 1
                if is_view(op) or op.name in ("constant", "arange") or op in deferred:
                    depths[op.result] = depths.get(op.operands[0], 0) + 1 if op.operands else 0
                elif _is_cheap(op) and depth < _DEEPEST and op.result not in shared_masks:
                    depths[op.result] = depth
                if op.result in depths:
                    self.leaves[op.result] = tuple(dict.fromkeys(self.sources(op.operands)))
        indices = _indices(kernel)
        self.slopes = Slopes(lambda value: value in self.leaves or value in indices)
        overhanging = [op for op in kernel.body.walk() if op.name in _OVERHANGING]
        values = [value for op in overhanging for value in (*self.sources(op.operands), op.result)]
        self._needing_margins = {value.shape for value in values}
        self._pitches: dict[Shape, int] = {}
        self._innermost = self._choose_innermost(kernel)

    def is_one_vector(self, shape: Shape) -> bool:
        """Whether tiles of this shape need no loop, and so can stay in registers from one nest to the next."""
        size = math.prod(shape)
        is_line = size == max(shape, default=0)
        return is_line and size <= self._lanes and size.bit_count() == 1 and shape not in self._needing_margins

    def innermost(self, shape: Shape) -> int:
        """The axis along which stored tiles of this shape are consecutive. The others keep their order."""
        return self._innermost.get(shape, last_axis(shape))

    @contextmanager
    def stored_along(self, shape: Shape, axis: int, pitch: int) -> Iterator[None]:
        """For code that has transposed all the tiles of this shape that it uses, into runs that lie so far apart."""
        before = self.innermost(shape)
        self._innermost[shape] = axis
        self._pitches[shape] = pitch
        yield
        self._innermost[shape] = before
        del self._pitches[shape]

    def pitch(self, shape: Shape) -> int:
        """The elements from one of a stored tile's runs to the next."""
        return self._pitches.get(shape, shape[self.innermost(shape)])

    def _choose_innermost(self, kernel: Kernel) -> dict[Shape, int]:
        """As most accesses of a shape lie in global memory, unless an op needs its tiles in row-major order."""
        votes: dict[Shape, Counter[int]] = {}
        row_major: set[Shape] = set()
        for op in kernel.body.walk():
            if op.name == "dot":
                row_major |= {op.result.shape, *(value.shape for value in self.sources(op.operands))}
            elif op.name == "reshape" and not is_view(op):
                row_major |= {op.result.shape, op.operands[0].shape}
            elif (axis := self._consecutive_axis(op)) is not None:
                votes.setdefault(op.operands[0].shape, Counter())[axis] += 1
        free = {shape: counts for shape, counts in votes.items() if shape not in row_major}
        return {shape: max(counts, key=lambda axis: (counts[axis], axis)) for shape, counts in free.items()}

    def _consecutive_axis(self, op: Op) -> int | None:
        if op.name not in ("load", "store"):
            return None
        pointer = op.operands[0]
        axes = [axis for axis, side in enumerate(pointer.shape) if side >= _SHORTEST_VECTOR]
        throughout = [axis for axis in axes if self._addresses.stride(pointer, axis) == 1]
        in_parts = (axis for axis in axes if self.slopes.along(pointer, axis) == pointer.scalar.size)
        return max(throughout or in_parts, default=None)

    def sources(self, values: Iterable[Value]) -> list[Value]:
        """What must exist for the values to be read."""
        return [leaf for value in values for leaf in self.leaves.get(value, (value,))]

    def steps(self, region: Region) -> list[NestStep]:
        steps: list[NestStep] = []  # last first
        first_use: dict[Value, int] = {}
        for op in reversed(region.ops):
            if op.name == "assume" or (len(op.results) == 1 and op.result in self.leaves):
                continue
            own = self._alone(op)
            place = self._place(own, steps, first_use)
            if place is None:
                place = len(steps)
                steps.append(NestStep([], own.shape))
            step = steps[place]
            step.ops.insert(0, op)
            step.effectful += own.effectful
            step.axis = own.axis if step.axis is None else step.axis
            for value, aligned in own.reads.items():
                step.reads[value] = aligned and step.reads.get(value, True)
                first_use[value] = max(place, first_use.get(value, 0))
        return steps[::-1]

    def _alone(self, op: Op) -> NestStep:
        nested = (op.name in _NESTED or OPS[op.name].elementwise) and not is_view(op)
        if op.name == "reshape" and op.operands[0].made_by("concat"):  # which is stored, and may have rows of two
            nested = False
        # A gather runs over its indices, and reads its source anywhere.
        roaming = op.operands[:1] if op.name == "gather" else []
        direct = op.operands[len(roaming) :]
        step = NestStep([op], (direct[0].shape or None) if nested else None)
        uses = self.sources(op.reads())
        if step.shape:
            moved = {*roaming, *self.sources(value for value in op.operands if value in self.leaves)}
            aligned = {value for value in direct if value not in moved}
        else:
            aligned = {value for value in _taken_over(op) if uses.count(value) == 1}
        step.reads = {value: value in aligned for value in uses}
        step.effectful = [op] if effects_of(op) else []
        step.axis = self._consecutive_axis(op)
        return step

    def _place(self, own: NestStep, steps: list[NestStep], first_use: dict[Value, int]) -> int | None:
        """The latest nest that the op can join."""
        (op,) = own.ops
        if own.shape is None:
            return None
        uses = [first_use[value] for value in op.results if value in first_use]
        whole = op.name in ("reduce", "reshape")  # no element of the result is ready before the nest ends
        best = None
        for place in range(len(steps) - 1, max(uses, default=0) - 1, -1):
            step = steps[place]
            read = [step.reads[value] for value in op.results if value in step.reads]
            conflicts = [other for other in step.effectful if own.effectful and self._conflict(op, other)]
            if (read and (whole or not all(read))) or not all(self._meet_in_place(op, other) for other in conflicts):
                break
            if step.shape == own.shape and len({step.axis, own.axis} - {None}) < 2:
                best = place
                if whole or not uses:
                    break  # going later would only keep its operands alive for longer
            elif step.shape is None and (step.ops[0].regions or step.ops[0].name == "dot") and (own.effectful or whole):
                break  # a dot may do loads of its own
            if conflicts:
                break  # it may go ahead of them in their nest, and no further
        return best

    def _conflict(self, op: Op, other: Op) -> bool:
        if "other" in effects_of(op) | effects_of(other) or not is_access(other):
            return True
        return (writes(op) or writes(other)) and self.aliasing.may_alias(op.operands[0], other.operands[0])

    def _meet_in_place(self, op: Op, other: Op) -> bool:
        """Whether a load and a later store share only each element's own address, as in `x[i] += 1`."""
        if (op.name, other.name) != ("load", "store") or op["volatile"]:
            return False
        return op.operands[0] is other.operands[0] and self._are_distinct(op.operands[0])

    def _are_distinct(self, pointer: Value) -> bool:
        """Whether each stride is a constant that passes over all that the smaller ones reach."""
        form = self._addresses.form(pointer)
        slopes = [(form.slope(axis), side) for axis, side in enumerate(pointer.shape) if side > 1]
        strides = [(0 if slope is None else slope.constant or 0, side) for slope, side in slopes]
        reach = 0
        for stride, side in sorted(strides):
            if stride <= reach:
                return False
            reach += stride * (side - 1)
        return True


def last_axis(shape: Shape) -> int:
    return max((axis for axis, side in enumerate(shape) if side > 1), default=len(shape) - 1)


def _is_cheap(op: Op) -> bool:
    if op.name in ("div", "rem") and op.operands[1].constant is None:
        return False
    return op.name in ARITHMETIC and is_exact(op)


def _shared_masks(kernel: Kernel) -> set[Value]:
    """The masks that take a division and are then broadcast. Storing one costs less than dividing again in each row."""
    divided: set[Value] = set()
    masks: set[Value] = set()
    for op in kernel.body.walk():
        if op.name == "broadcast":
            masks.update(value for value in op.operands if value in divided and value.element == I1)
        elif op.name in ("div", "rem") or not divided.isdisjoint(op.operands):
            divided.update(value for value in op.results if value.shape)
    return masks


def _indices(kernel: Kernel) -> set[Value]:
    """The integer tiles that depend only on coordinates and scalars, and so can be computed again anywhere."""
    depths: dict[Value, int] = {}
    for op in kernel.body.walk():
        is_renaming = is_view(op) and op.name != "slice"
        if (op.name in ("constant", "arange", *ARITHMETIC) or is_renaming) and is_exact(op):
            depth = max((depths.get(value, _DEEPEST) for value in op.operands if value.shape), default=0) + 1
            if depth < _DEEPEST:
                depths[op.result] = depth
    return set(depths)


def _taken_over(op: Op) -> list[Value]:
    """The operands whose buffers the op's results may go on living in."""
    if op.name in ("dot", "for"):
        return op.operands[2:]
    return op.operands if op.name == "while" else []


def _deferred(kernel: Kernel, users: dict[Value, list[Op | Region]]) -> Iterator[Op]:
    """The loads that a dot can do itself, and the casts between: nothing else uses them, and nothing writes first."""
    for region in kernel.body.regions():
        for end, dot in enumerate(region.ops):
            for operand in dot.operands[:2] if dot.name == "dot" else ():
                chain = feeding(operand)
                if chain and chain[-1].name == "load" and chain[-1] in region.ops:
                    between = region.ops[region.ops.index(chain[-1]) : end]
                    quiet = not any(effects_of(op) - {"read"} for op in between)
                    if quiet and all(len(users[op.result]) == 1 for op in chain):
                        yield from chain
