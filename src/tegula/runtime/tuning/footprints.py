"""Which memory a launch may read and write, as far as its IR shows. The tuner copies by it."""

from dataclasses import dataclass, field

import numpy as np

from tegula.driver.device import read_bytes
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import OPS
from tegula.ir.types import Pointer
from tegula.passes.analysis.aliasing import ANYWHERE, Aliasing, is_access
from tegula.passes.analysis.flow import merges
from tegula.runtime.launch.plan import ReadyLaunch


@dataclass
class Footprint:
    """Each set holds indices of parameters, and ANYWHERE for an address that is loaded or made of numbers."""

    read: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    sources: set[int] = field(default_factory=set)  # of such addresses that are written to: tables, and numbers

    @property
    def writes_anywhere(self) -> bool:
        return ANYWHERE in self.written

    def may_read(self, index: int) -> bool:
        return index in self.read or ANYWHERE in self.read


def footprint_of(kernel: Kernel) -> Footprint:
    aliasing = Aliasing(kernel)
    footprint = Footprint()
    for op in kernel.body.walk():
        if op.name == "inline_asm" and not op["pure"]:
            touched = _touched_by_assembly(op, aliasing)
            footprint.read |= touched
            footprint.written |= touched
            footprint.sources |= touched & {ANYWHERE}
        elif is_access(op):
            origins = aliasing.origins(op.operands[0])
            if "read" in OPS[op.name].effects:
                footprint.read |= origins
            if "write" in OPS[op.name].effects:
                footprint.written |= origins
                if ANYWHERE in origins:
                    footprint.sources |= _sources_of(op.operands[0], kernel, aliasing) or {ANYWHERE}
    return footprint


def _is_wide(value: Value) -> bool:
    """Whether the value can hold an address."""
    return isinstance(value.element, Pointer) or (value.element.is_integer and value.element.bits == 64)


def _touched_by_assembly(op: Op, aliasing: Aliasing) -> set[int]:
    """PTX with side effects may read and write through any address that it is given."""
    touched: set[int] = set()
    for operand in filter(_is_wide, op.operands):
        origins = aliasing.origins(operand)
        # An integer that comes from a pointer argument leads into that array.
        touched |= origins if isinstance(operand.element, Pointer) else origins - {ANYWHERE} or {ANYWHERE}
    return touched


def _sources_of(pointer: Value, kernel: Kernel, aliasing: Aliasing) -> set[int]:
    """The arrays that a pointer is loaded from, and the 64-bit arguments that it is made of."""
    merged = merges(kernel.body)
    indices = {value: index for index, value in enumerate(kernel.parameters)}
    found: set[int] = set()
    seen: set[Value] = set()
    pending = [pointer]
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if value in merged:
            pending += merged[value]
        elif value.op is None:
            if value in indices and not isinstance(value.element, Pointer):
                found.add(indices[value])
        elif is_access(value.op):
            found |= aliasing.origins(value.op.operands[0])
        else:
            pointers = [operand for operand in value.op.operands if isinstance(operand.element, Pointer)]
            pending += pointers or filter(_is_wide, value.op.operands)
    return found


def addresses_written(launch: ReadyLaunch, footprint: Footprint) -> set[int] | None:
    """The addresses that the launch's tables and numbers give it to write through, or None if they cannot be told."""
    if ANYWHERE in footprint.sources:
        return None
    tables = {array.index: array.view for array in launch.arrays}
    addresses = {launch.numbers[index] for index in footprint.sources - tables.keys()}
    for view in (tables[index] for index in footprint.sources & tables.keys()):
        if view.element.size != 8:
            return None
        addresses.update(read_bytes(view.device, *view.span, launch.stream).view(np.uint64).tolist())
    return addresses - {0}
