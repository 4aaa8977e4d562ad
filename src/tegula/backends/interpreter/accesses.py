"""The ops on memory. Each comes down to a row of addresses, which is checked and then read or written as bits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tegula.backends.interpreter.arithmetic import binary, convert
from tegula.backends.interpreter.memory import CheckedExtent, CheckedMemory
from tegula.backends.interpreter.races import Clock, Race
from tegula.backends.interpreter.values import Array, Fault, OutOfBounds, Traced, bits_of, dtype_of, plain
from tegula.ir.nodes import Op
from tegula.ir.ops import OPS
from tegula.ir.types import F64, I1, Scalar, Shape


def _rank(halves: Array) -> Array:
    """Orders 16-bit floats by sign and magnitude."""
    bits = bits_of(halves)
    return np.where(bits >= 0x8000, ~bits, bits | 0x8000)


def _atomic_update(kind: str, element: Scalar) -> Callable[[Array, Array], Array]:
    if kind == "exchange":
        return lambda old, new: new
    if element.is_float and kind in ("min", "max"):
        wins = np.less if kind == "min" else np.greater
        return lambda old, new: np.where(wins(_rank(new), _rank(old)), new, old)
    return binary(kind, element)


class Accesses:
    """One program's way to the memory. There is a method for each op, with the op's name and operands."""

    def __init__(self, memory: CheckedMemory, clock: Clock, waits: bool) -> None:
        self.memory = memory
        self.clock = clock
        self.waits = waits  # whether the kernel has a loop that could wait for a change

    def load(self, op: Op, pointer: Any, mask: Array, other: Any) -> Array:
        element = op.result.scalar
        tile = bits_of(np.array(plain(other), order="C")).reshape(-1)
        for area, addresses, lanes in self._checked(op, pointer, mask):
            if area.history and op.attributes.get("volatile"):  # this is how kernels poll a flag
                area.history.acquire(self.clock, addresses)
            elif area.history:
                self._record(area, op, addresses, lanes, area.history.read)
            tile[lanes] = area.view(element.size)[(addresses - area.base) // element.size]
        return _from_bits(tile, element, op.result.shape)

    def store(self, op: Op, pointer: Any, mask: Array, value: Any) -> None:
        tile = bits_of(plain(value)).reshape(-1)
        for area, addresses, lanes in self._checked(op, pointer, mask):
            self._write(op, area, addresses, lanes, tile[lanes])

    def atomic(self, op: Op, pointer: Any, mask: Array, value: Any) -> Array:
        tile = np.ravel(plain(value))
        apply = _atomic_update(op["kind"], op.result.scalar)
        return self._modify(op, pointer, mask, lambda old, lanes: bits_of(apply(old.view(tile.dtype), tile[lanes])))

    def compare_exchange(self, op: Op, pointer: Any, expected: Any, value: Any) -> Array:
        wanted, tile = (bits_of(plain(each)).reshape(-1) for each in (expected, value))
        mask = np.ones(op.result.shape, bool)
        return self._modify(op, pointer, mask, lambda old, lanes: np.where(old == wanted[lanes], tile[lanes], old))

    def block_load(self, op: Op, *block: Any) -> Array:
        element = op.result.scalar
        shape = op.result.shape
        padding = convert(np.float64(np.nan if op["padding"] == "nan" else 0), F64, element)
        return self.load(op, *_block_pointers(block, element, shape), np.broadcast_to(padding, shape))

    def block_store(self, op: Op, *operands: Any) -> None:
        stored = op.operands[-1]
        self.store(op, *_block_pointers(operands[:-1], stored.scalar, stored.shape), operands[-1])

    def _checked(self, op: Op, pointer: Any, mask: Array) -> Iterator[tuple[CheckedExtent, Array, Array]]:
        """The addresses that the mask lets through and their row-major indices in the tile, area by area."""
        lanes = np.flatnonzero(mask)
        if not len(lanes):
            return
        pointer = pointer if type(pointer) is Traced else Traced(pointer)
        size = op.operands[0].scalar.size
        writing = "write" in OPS[op.name].effects
        addresses = np.ravel(pointer.data)[lanes]
        origin = pointer.origin if type(pointer.origin) is int else np.ravel(pointer.origin)[lanes]
        try:
            for area, chosen in self.memory.split(addresses, origin, lanes):
                area.check(addresses[chosen], lanes[chosen], size, writing)
                yield area, addresses[chosen], lanes[chosen]
        except OutOfBounds as fault:
            raise _with_overflow(fault, op, pointer) from None

    def _write(self, op: Op, area: CheckedExtent, addresses: Array, lanes: Array, bits: Array) -> None:
        view = area.view(bits.itemsize)
        indices = (addresses - area.base) // bits.itemsize
        old = view[indices]
        view[indices] = bits
        new = view[indices]  # of several elements with one address, the one that won
        if area.history:
            self._record(area, op, addresses, lanes, area.history.write, old != new)
        if self.waits:
            self.memory.note_change(addresses, old, new)

    def _modify(self, op: Op, pointer: Any, mask: Array, update: Callable[[Array, Array], Array]) -> Array:
        element = op.result.scalar
        olds = np.zeros(np.size(mask), f"u{element.size}")
        for area, addresses, lanes in self._checked(op, pointer, mask):
            if area.history and op["order"] in ("acquire", "acq_rel"):
                area.history.acquire(self.clock, addresses)
            for turn in _turns(addresses):
                olds[lanes[turn]] = old = area.view(element.size)[(addresses[turn] - area.base) // element.size]
                self._write(op, area, addresses[turn], lanes[turn], update(old, lanes[turn]))
            if area.history and op["order"] in ("release", "acq_rel"):
                area.history.release(self.clock, addresses)
        return _from_bits(olds, element, op.result.shape)

    def _record(
        self, area: CheckedExtent, op: Op, addresses: Array, lanes: Array, enter: Callable[..., None], *more: Any
    ) -> None:
        size = op.operands[0].scalar.size
        try:
            enter(self.clock, op, addresses, size, *more)
        except Race as race:
            target = area.describe(int(addresses[race.position]), size)
            earlier = race.earlier
            did = "wrote" if "write" in OPS[earlier.op.name].effects else "read"
            deed = f"{'writes' if more else 'reads'} {target}, in a race with program {earlier.program}"
            advice = (
                f"That program {did} it at {earlier.op.location}, and programs run in any order. "
                "Give each program its own elements, use atomics, or order the two by a release and an acquire."
            )
            raise Fault(deed, advice, int(lanes[race.position])) from None


def _with_overflow(fault: OutOfBounds, access: Op, pointer: Traced) -> Fault:
    """The fault, moved to the arithmetic that wrapped, if that changed the address."""
    lane = fault.element or 0
    if not pointer.overflowed or np.ravel(pointer.exact)[lane] == np.ravel(pointer.data)[lane]:
        return fault
    bits = pointer.overflowed.result.element.bits
    deed = f"overflows int{bits} on the way to an address, and {fault.deed}"
    advice = f"The address is used at {access.location}. Unless it should wrap, convert an operand with .to(tl.int64)."
    return Fault(deed, advice, lane, pointer.overflowed)


def _from_bits(bits: Array, element: Scalar, shape: Shape) -> Array:
    return (bits != 0 if element == I1 else bits.view(dtype_of(element))).reshape(shape)


def _turns(addresses: Array) -> Sequence[Any]:
    """Splits the positions so that no part has an address twice. Equal addresses take their turns in order."""
    if len(addresses) == 1:
        return [slice(None)]
    order = np.argsort(addresses, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    return np.split(order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1])


def _block_pointers(block: Sequence[Any], element: Scalar, shape: Shape) -> tuple[Traced, Array]:
    """A tile's pointers, and which of them lie inside the array."""
    base = block[0] if type(block[0]) is Traced else Traced(block[0])
    sizes, strides, starts = np.array([plain(each) for each in block[1:]], np.int64).reshape(3, -1)
    offsets: Array = 0
    inside: Array = True
    for axis, steps in enumerate(np.indices(shape, sparse=True)):
        coordinates = starts[axis] + steps
        offsets = offsets + coordinates * (strides[axis] * element.size)
        inside = inside & (coordinates >= 0) & (coordinates < sizes[axis])
    exact = base.exact + offsets if base.overflowed else None
    return Traced(base.data + offsets, int(base.origin), exact, base.overflowed), inside
