"""Appends ops to a region, working out their result types. It checks nothing: that is the verifier's job."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tegula.ir.functions import SIGNATURES
from tegula.ir.location import UNKNOWN, Location
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.ops import OPS, Block, types_of, without
from tegula.ir.types import I1, I32, Element, Number, Scalar, Shape, Type


def region_taking(types: Sequence[Type]) -> Region:
    return Region([Value(each) for each in types])


class Builder:
    def __init__(self, region: Region | None = None, location: Location = UNKNOWN) -> None:
        self.region = region or Region()
        self.location = location

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        outer = self.region
        self.region = region
        try:
            yield region
        finally:
            self.region = outer

    def emit(
        self,
        name: str,
        operands: Sequence[Value] = (),
        types: Sequence[Type] = (),
        regions: Sequence[Region] = (),
        **attributes: Any,
    ) -> Op:
        results = [Value(each) for each in types]
        op = Op(name, list(operands), results, OPS[name].defaults | attributes, list(regions), self.location)
        self.region.ops.append(op)
        return op

    def value(self, name: str, operands: Sequence[Value], type: Type, **attributes: Any) -> Value:
        """Emits an op with one result, and returns that."""
        return self.emit(name, operands, [type], **attributes).result

    def constant(self, number: Number, element: Scalar = I32, shape: Shape = ()) -> Value:
        return self.value("constant", [], Type(element, shape), value=element.wrap(number))

    def like(self, number: Number, model: Value) -> Value:
        return self.constant(number, model.scalar, model.shape)

    def arange(self, count: int, element: Scalar = I32) -> Value:
        return self.value("arange", [], Type(element, (count,)))

    def coordinates(self, shape: Shape, axis: int, element: Scalar = I32) -> Value:
        """A tile in which each element holds its own index along `axis`."""
        row = tuple(side if each == axis else 1 for each, side in enumerate(shape))
        return self.broadcast(self.reshape(self.arange(shape[axis], element), row), shape)

    def broadcast(self, source: Value, shape: Shape) -> Value:
        """As NumPy does it: missing axes are added in front."""
        if source.shape:
            source = self.reshape(source, (1,) * (len(shape) - len(source.shape)) + source.shape)
        return source if source.shape == shape else self.value("broadcast", [source], Type(source.element, shape))

    def reshape(self, source: Value, shape: Shape) -> Value:
        return source if source.shape == shape else self.value("reshape", [source], Type(source.element, shape))

    def transpose(self, source: Value, order: Sequence[int]) -> Value:
        shape = tuple(source.shape[axis] for axis in order)
        return self.value("transpose", [source], Type(source.element, shape), order=tuple(order))

    def slice(self, source: Value, starts: Shape, shape: Shape, steps: Shape | None = None) -> Value:
        return self.value(
            "slice", [source], Type(source.element, shape), starts=starts, steps=steps or (1,) * len(shape)
        )

    def concat(self, left: Value, right: Value, axis: int) -> Value:
        shape = (*left.shape[:axis], left.shape[axis] + right.shape[axis], *left.shape[axis + 1 :])
        return self.value("concat", [left, right], Type(left.element, shape), axis=axis)

    def binary(self, name: str, left: Value, right: Value | Number, **attributes: Any) -> Value:
        right = right if isinstance(right, Value) else self.like(right, left)
        return self.value(name, [left, right], left.type, **attributes)

    def compare(self, predicate: str, left: Value, right: Value | Number) -> Value:
        right = right if isinstance(right, Value) else self.like(right, left)
        return self.value("compare", [left, right], Type(I1, left.shape), predicate=predicate)

    def select(self, condition: Value, chosen: Value, other: Value) -> Value:
        return self.value("select", [condition, chosen, other], chosen.type)

    def cast(self, source: Value, element: Scalar, rounding: str = "nearest") -> Value:
        if source.element == element:
            return source
        return self.value("cast", [source], Type(element, source.shape), rounding=rounding)

    def bitcast(self, source: Value, element: Element) -> Value:
        return source if source.element == element else self.value("bitcast", [source], Type(element, source.shape))

    def math(self, function: str, *operands: Value) -> Value:
        element = I32 if SIGNATURES[function].endswith("i") else operands[0].element
        return self.value("math", operands, Type(element, operands[0].shape), function=function)

    def offset(self, pointer: Value, elements: Value) -> Value:
        return self.value("offset", [pointer, elements], pointer.type)

    def reduce(self, sources: Sequence[Value], axis: int, combine: Region) -> list[Value]:
        types = [Type(source.element, without(source.shape, axis)) for source in sources]
        return self.emit("reduce", sources, types, [combine], axis=axis).results

    def dot(
        self, a: Value, b: Value, accumulator: Value, precision: str = "ieee", narrow_depth: int | None = None
    ) -> Value:
        return self.value("dot", [a, b, accumulator], accumulator.type, precision=precision, narrow_depth=narrow_depth)

    def load(self, pointer: Value, mask: Value | None = None, other: Value | None = None, **attributes: Any) -> Value:
        operands = [pointer, mask or self.constant(1, I1, pointer.shape), other or self.like(0, pointer)]
        return self.value("load", operands, Type(pointer.scalar, pointer.shape), **attributes)

    def store(self, pointer: Value, value: Value, mask: Value | None = None, **attributes: Any) -> None:
        self.emit("store", [pointer, mask or self.constant(1, I1, pointer.shape), value], **attributes)

    def block_load(self, block: Block, shape: Shape, padding: str = "zero", eviction: str = "") -> Value:
        tile = Type(block.base.scalar, shape)
        return self.value("block_load", block.operands, tile, padding=padding, eviction=eviction)

    def block_store(self, block: Block, tile: Value) -> None:
        self.emit("block_store", [*block.operands, tile])

    def loop(self, bounds: Sequence[Value], initial: Sequence[Value], body: Region, **attributes: Any) -> list[Value]:
        """A `for` over (start, stop, step)."""
        return self.emit("for", [*bounds, *initial], types_of(initial), [body], **attributes).results

    def branch(self, condition: Value, then: Region, otherwise: Region | None = None) -> list[Value]:
        return self.emit("if", [condition], types_of(then.results), [then, otherwise or Region()]).results
