"""Makes a kernel check each access against the array that its pointer came from, for `debug=True`."""

from functools import reduce

from tegula.ir.builder import Builder
from tegula.ir.nodes import Facts, Kernel, Op, Value
from tegula.ir.types import U64, Pointer, Type
from tegula.passes.analysis.aliasing import ANYWHERE, Aliasing, is_access, writes
from tegula.passes.blocks import expand_blocks
from tegula.passes.pipeline import prepare


def with_bounds_checks(kernel: Kernel) -> Kernel:
    """A copy with two more parameters for each pointer: the first address of its array, and the one after the last.

    An address that was loaded or made from an integer belongs to no array, and is not checked.
    """
    kernel = prepare(kernel)
    expand_blocks(kernel)
    aliasing = Aliasing(kernel)
    limits = {
        index: (Value(Type(U64), "start"), Value(Type(U64), "stop"))
        for index, parameter in enumerate(kernel.parameters)
        if isinstance(parameter.element, Pointer)
    }
    for region in list(kernel.body.regions()):
        ops = region.ops
        region.ops = []
        for op in ops:
            origins = aliasing.origins(op.operands[0]) if is_access(op) else frozenset()
            if origins and ANYWHERE not in origins:
                arrays = {kernel.parameters[origin].name: limits[origin] for origin in sorted(origins)}
                _check(Builder(region, op.location), op, arrays)
            region.ops.append(op)
    kernel.parameters.extend(limit for pair in limits.values() for limit in pair)
    kernel.facts += [Facts()] * (2 * len(limits))
    return kernel


def _check(emit: Builder, access: Op, arrays: dict[str, tuple[Value, Value]]) -> None:
    pointer = access.operands[0]
    address = emit.bitcast(pointer, U64)
    end = emit.binary("add", address, pointer.scalar.size)

    def is_within(start: Value, stop: Value) -> Value:
        start = emit.broadcast(start, pointer.shape)
        stop = emit.broadcast(stop, pointer.shape)
        begins_within = emit.binary("and", emit.compare("ge", address, start), emit.compare("lt", address, stop))
        return emit.binary("and", begins_within, emit.compare("le", end, stop))

    is_safe = reduce(lambda one, other: emit.binary("or", one, other), [is_within(*each) for each in arrays.values()])
    if access.name != "compare_exchange":
        mask = access.operands[1]
        access.operands[1] = emit.binary("and", mask, is_safe)  # a load may be computed ahead of the assertion
        is_safe = emit.binary("or", is_safe, emit.binary("xor", mask, 1))
    deed = f"{'writes' if writes(access) else 'reads'} out of the bounds of {' and '.join(arrays)}"
    emit.emit("assert", [is_safe], message=f"this {deed}. TEGULA_INTERPRET=1 tells which element")
