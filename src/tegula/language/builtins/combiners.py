"""Assertions inside the combining function of a reduction or a scan.

A back end may combine in any order, and combine padding too, so the function can have no effects. Its assertions
become one more value that is combined, the number of one that has failed or else 0, and are checked afterwards.
"""

from tegula.ir.builder import Builder
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.types import I32, Type
from tegula.language.context import builder


class Combiner:
    def __init__(self, region: Region) -> None:
        self.region = region
        self._assertions = [op for op in region.walk() if op.name == "assert"]
        if not self._assertions:
            return
        earlier = Value(Type(I32))
        later = Value(Type(I32))
        region.arguments.insert(len(region.results), earlier)
        region.arguments.append(later)
        failure = self._without_assertions(region, earlier)
        region.results.append(Builder(region, builder().location).binary("max", failure, later))

    def _without_assertions(self, region: Region, failure: Value) -> Value:
        """Rewrites the region, and gives what `failure` is at its end."""
        ops = region.ops
        region.ops = []
        for op in ops:
            emit = Builder(region, op.location)
            if op.name == "assert" and not op.operands[0].shape:
                number = emit.constant(self._assertions.index(op) + 1)
                failure = emit.select(op.operands[0], failure, emit.binary("max", failure, number))
                continue
            region.ops.append(op)
            if op.name in ("if", "for") and any(inner.name == "assert" for inner in op.walk()):
                failure = self._carry_through(op, failure)
        return failure

    def _carry_through(self, op: Op, failure: Value) -> Value:
        if op.name == "for":
            op.operands.append(failure)
            failure = Value(Type(I32))
            op.regions[0].arguments.append(failure)
        for region in op.regions:
            region.results.append(self._without_assertions(region, failure))
        op.results.append(Value(Type(I32), op=op))
        return op.results[-1]

    def operands(self, sources: list[Value]) -> list[Value]:
        return [*sources, builder().constant(0, I32, sources[0].shape)] if self._assertions else sources

    def checked(self, results: list[Value]) -> list[Value]:
        """Emits the assertions, and gives the user's results."""
        for number, assertion in enumerate(self._assertions, 1):
            emit = Builder(builder().region, assertion.location)
            emit.emit("assert", [emit.compare("ne", results[-1], number)], **assertion.attributes)
        return results[:-1] if self._assertions else results
