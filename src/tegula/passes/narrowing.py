"""Makes a loop carry one copy of a float tile that repeats along an axis.

    count = zeros((64, 8))                        count = zeros((1, 8))
    for ...:                                ->    for ...:
        count = where(columns, count + 1, count)      count = where(columns, count + 1, count)
        mean += (x - mean) / count                    mean += (x - mean) / broadcast(count)

A thread then works out one reciprocal where it had one for each of its rows.
"""

from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value
from tegula.ir.ops import OPS
from tegula.ir.types import Shape, Type
from tegula.passes.rewriting import rewrite


def narrow_carried_tiles(kernel: Kernel) -> None:
    loops = [op for op in kernel.body.walk() if op.name == "for"]
    if not any(_is_float_tile(result) for loop in loops for result in loop.results):
        return
    repeats = _Repeats(kernel)
    if not any(repeats.is_narrow(result) for loop in loops for result in loop.results):
        return
    for loop in loops:
        repeats.narrow_arguments(loop.regions[0])
    rewrite(kernel.body, repeats.narrowed)


def _is_float_tile(value: Value) -> bool:
    return bool(value.shape) and value.element.is_float


def _is_float_arithmetic(op: Op) -> bool:
    return OPS[op.name].elementwise and op.name != "hint" and any(map(_is_float_tile, [*op.operands, op.result]))


class _Repeats:
    """Each tile's shape with 1 along the axes where it repeats. A carried tile is taken to, until it is seen not to."""

    def __init__(self, kernel: Kernel) -> None:
        self.shapes: dict[Value, Shape] = {}
        for op in kernel.body.walk():
            if op.name == "for":
                carried = filter(_is_float_tile, op.regions[0].arguments)
                self.shapes |= {argument: (1,) * len(argument.shape) for argument in carried}
        earlier = None
        while self.shapes != earlier:
            earlier = dict(self.shapes)
            self._follow(kernel.body)

    def shape_of(self, value: Value) -> Shape:
        ones = (1,) * len(value.shape)
        if value.constant is not None:
            return ones
        if broadcast := value.made_by("broadcast"):
            return broadcast.operands[0].shape or ones
        return self.shapes.get(value, value.shape)

    def is_narrow(self, value: Value) -> bool:
        return self.shapes.get(value, value.shape) != value.shape

    def _join(self, values: list[Value]) -> Shape:
        return tuple(map(max, zip(*map(self.shape_of, values), strict=True)))

    def _follow(self, region: Region) -> None:
        for op in region.ops:
            for inner in op.regions:
                self._follow(inner)
            if _is_float_arithmetic(op):
                self.shapes[op.result] = self._join(op.operands)
            for at, result in enumerate(op.results):
                if op.name == "if" and _is_float_tile(result):
                    self.shapes[result] = self._join([arm.results[at] for arm in op.regions])
                elif op.name == "for" and _is_float_tile(result):
                    body = op.regions[0]
                    self.shapes[result] = self._join([op.operands[3 + at], body.arguments[1 + at], body.results[at]])
                    self.shapes[body.arguments[1 + at]] = self.shapes[result]

    def _narrow_type(self, value: Value) -> Type:
        shape = self.shapes[value]
        return Type(value.element, shape if max(shape) > 1 else ())

    def narrow_arguments(self, body: Region) -> None:
        head = Builder(Region())
        widened = {}
        for at, argument in enumerate(body.arguments):
            if self.is_narrow(argument):
                body.arguments[at] = Value(self._narrow_type(argument), argument.name)
                widened[argument] = head.broadcast(body.arguments[at], argument.shape)
        body.substitute(widened)
        body.ops[:0] = head.region.ops

    def narrowed(self, builder: Builder, op: Op) -> list[Value] | None:
        """The op on narrow operands, and then broadcasts of its results."""
        places = [at for at, result in enumerate(op.results) if self.is_narrow(result)]
        if not places:
            return None
        operands = list(op.operands)
        types = [result.type for result in op.results]
        for at in places:
            types[at] = self._narrow_type(op.results[at])
            shape = types[at].shape
            for region in op.regions:
                region.results[at] = _one_copy(Builder(region, op.location), region.results[at], shape)
            if op.name == "for":
                operands[3 + at] = _one_copy(builder, operands[3 + at], shape)
            elif op.name != "if":
                operands = [_one_copy(builder, operand, shape) for operand in operands]
        results = [Value(each, result.name) for each, result in zip(types, op.results, strict=True)]
        builder.region.ops.append(Op(op.name, operands, results, op.attributes, op.regions, op.location))
        return [builder.broadcast(result, wide.shape) for result, wide in zip(results, op.results, strict=True)]


def _one_copy(builder: Builder, tile: Value, shape: Shape) -> Value:
    """A constant or a broadcast, or a tile that is no larger anyway, in that shape."""
    if tile.constant is not None:
        return builder.constant(tile.constant, tile.scalar, shape)
    broadcast = tile.made_by("broadcast")
    source = broadcast.operands[0] if broadcast else tile
    return builder.broadcast(source, shape) if shape else builder.reshape(source, ())
