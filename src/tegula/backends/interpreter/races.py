"""Finds two programs that touch one element, at least one to change it, with no release and acquire between them.

Releases cut a program's run into epochs. A program knows a set of epochs to be over: those published by the releases
that it has acquired. Each element remembers its last writer and its last two readers, and an access races with those
whose epoch it does not know. Whatever bounds the memory used here may hide a race, but never invents one.
"""

from typing import NamedTuple

import numpy as np

from tegula.backends.interpreter.values import Array
from tegula.ir.nodes import Op

MOST_SLOTS = 1 << 22  # elements this far apart share a slot, and the later one takes it over
_MOST_FLAGS = 1 << 12  # atomics on further addresses of one array all synchronise with each other
_FEW = 4

ATOMICS = ("atomic", "compare_exchange")
Place = tuple[int, int, int]


class Access(NamedTuple):
    program: Place
    op: Op
    epoch: int


class Race(Exception):
    def __init__(self, position: int, earlier: Access) -> None:
        self.position = position
        self.earlier = earlier


class Ledger:
    """The accesses of a launch. A stamp names one: its program's number in the high half, its index in the low."""

    def __init__(self) -> None:
        self.accesses: list[Access] = []
        self.epochs = 0


class Clock:
    """One program's place in the order of events. A set of epochs is the bits of an integer."""

    def __init__(self, ledger: Ledger, place: Place, number: int) -> None:
        self.ledger = ledger
        self.place = place
        self.number = number + 1
        self.known = 0
        self.epoch = 0
        self.stamps: dict[Op, int] = {}  # of this epoch

    def stamp(self, op: Op) -> int:
        if op not in self.stamps:
            if not self.stamps:
                self.epoch = self.ledger.epochs
                self.ledger.epochs = self.ledger.epochs + 1
            self.stamps[op] = self.number << 32 | len(self.ledger.accesses)
            self.ledger.accesses.append(Access(self.place, op, self.epoch))
        return self.stamps[op]

    def release(self) -> int:
        if self.stamps:
            self.known |= 1 << self.epoch
            self.stamps = {}
        return self.known

    def check(self, op: Op, stamps: Array) -> None:
        """Raises Race unless each access, where there is one, comes before `op`."""
        foreign = (stamps > 0) & (stamps >> 32 != self.number)
        if foreign.any():
            for stamp in np.unique(stamps[foreign]).tolist():
                earlier = self.ledger.accesses[stamp & 0xFFFFFFFF]
                if not (self.known >> earlier.epoch & 1 or (op.name in ATOMICS and earlier.op.name in ATOMICS)):
                    raise Race(int((stamps == stamp).argmax()), earlier)


class History:
    """Who last touched the elements in a range of addresses, and what was released there."""

    def __init__(self, start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        self.grain = 16  # bytes to a slot: those of the narrowest access so far
        self.flags: dict[int, int] = {}  # the epochs released at each address
        self.unplaced = self.released = 0  # those released at addresses not in `flags`, and those released anywhere

    def _slots(self, addresses: Array, size: int) -> Array:
        """A row for each `grain` bytes of an element, with a column for each address."""
        if size < self.grain:
            self.grain = size
            count = (self.stop - self.start) // size + 1
            self.writer, self.reader, self.other_reader = np.zeros((3, min(count, MOST_SLOTS)), np.int64)
            self.owner = np.zeros(MOST_SLOTS, np.int64) if count > MOST_SLOTS else None
        grains = (addresses - self.start) // self.grain + np.arange(size // self.grain)[:, None]
        if self.owner is None:
            return grains
        slots = grains % (MOST_SLOTS - 1)  # an odd number, so that strides of a power of two spread out
        taken = slots[self.owner[slots] != grains]
        self.writer[taken] = self.reader[taken] = self.other_reader[taken] = 0
        self.owner[slots] = grains
        # Where two of these want one slot, the loser gets the spare one, which remembers nothing.
        self.writer[-1] = self.reader[-1] = self.other_reader[-1] = 0
        return np.where(self.owner[slots] == grains, slots, -1)

    def read(self, clock: Clock, op: Op, addresses: Array, size: int) -> None:
        for slots in self._slots(addresses, size):
            clock.check(op, self.writer[slots])
            last = self.reader[slots]
            if last.any():
                self.other_reader[slots] = np.where(last >> 32 == clock.number, self.other_reader[slots], last)
            self.reader[slots] = clock.stamp(op)

    def write(self, clock: Clock, op: Op, addresses: Array, size: int, changed: Array) -> None:
        """Storing what is there already disturbs nobody. Its stamp is negative, and only a later change minds it."""
        for slots in self._slots(addresses, size):
            last = self.writer[slots]
            for stamps in (last, self.reader[slots], self.other_reader[slots]):
                if stamps.any():
                    clock.check(op, np.abs(stamps) * changed)
            stamp = clock.stamp(op)
            self.writer[slots] = np.where(changed, stamp, last if op.name in ATOMICS else -stamp)

    def acquire(self, clock: Clock, addresses: Array) -> None:
        if len(addresses) > _FEW:
            clock.known |= self.released
            return
        for address in addresses.tolist():
            clock.known |= self.unplaced | self.flags.get(address, 0)

    def release(self, clock: Clock, addresses: Array) -> None:
        epochs = clock.release()
        self.released |= epochs
        for address in addresses[: _FEW + 1].tolist():
            if len(addresses) <= _FEW and (address in self.flags or len(self.flags) < _MOST_FLAGS):
                self.flags[address] = self.flags.get(address, 0) | epochs
            else:
                self.unplaced |= epochs
