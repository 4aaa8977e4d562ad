"""Gives each buffer its address in a block's shared memory, in program order.

Rings and staged tiles have fixed sizes. An exchange between threads, and a store's staging, are cut to the `room` that
is left at their place. So the addresses are handed out while the statements are made.
"""

from dataclasses import dataclass

from tegula.backends.cuda.layout.shared_tiles import round_up
from tegula.errors import OutOfResources
from tegula.ir.location import Location

_SMALL = 1024  # bytes
_SPARE = 8 * 1024  # bytes that may be spent on keeping buffers apart
_CROWDED = 24 * 1024  # bytes. A block that takes more may keep another off its multiprocessor


class SharedMemoryFull(OutOfResources):
    """The same kernel might fit with shallower rings."""


@dataclass(frozen=True, eq=False)
class Allocation:
    start: int
    size: int
    purpose: str
    location: Location
    lingers: bool = False  # whether an mma in flight may read it even after a barrier

    def overlaps(self, other: "Allocation") -> bool:
        return other.start < self.start + self.size and self.start < other.start + other.size


def _lowest(size: int, alignment: int, avoided: list[Allocation]) -> int:
    start = 0
    for other in sorted(avoided, key=lambda each: each.start):
        if start + size <= other.start:
            break
        start = max(start, round_up(other.start + other.size, alignment))
    return start


class SharedMemory:
    def __init__(self, capacity: int, warps: int) -> None:
        self.capacity = capacity
        self.peak = 0
        self._live: list[Allocation] = []
        self._all: list[Allocation] = []
        self._just_freed: list[Allocation] = []  # since the last barrier
        self._spare = _SPARE if warps > 1 else 0  # one warp waits for nobody

    def allocate(
        self, size: int, alignment: int, purpose: str, location: Location, untouched: bool = False
    ) -> Allocation:
        """The lowest free range. An `untouched` one has had no earlier use, as what works asynchronously needs."""
        start = _lowest(size, alignment, self._all if untouched else self._live)
        return self._take(Allocation(start, size, purpose, location))

    def allocate_apart(self, size: int, alignment: int, purpose: str, location: Location, lingers: bool) -> Allocation:
        """A range a little above the lowest, if that may save waiting for an earlier buffer's readers."""
        start = _lowest(size, alignment, self._live)
        limit = min(start + size + self._spare, self.capacity)
        if size > _SMALL:
            limit = min(limit, max(self.peak, _CROWDED))
        for avoided in (self._all, self._live + self._just_freed):
            apart = _lowest(size, alignment, avoided)
            if apart + size <= limit:
                start = apart
                break
        return self._take(Allocation(start, size, purpose, location, lingers))

    def _take(self, allocation: Allocation) -> Allocation:
        self._live.append(allocation)
        self._all.append(allocation)
        self.peak = max(self.peak, allocation.start + allocation.size)
        if self.peak > self.capacity:
            listed = [f"  {each.size} bytes for {each.purpose} at {each.location}" for each in self._live]
            message = f"the tiles need {self.peak} bytes of shared memory, and the GPU has {self.capacity}"
            raise SharedMemoryFull(allocation.location.report(message, "\n".join([*listed, "Use smaller tiles."])))
        return allocation

    def free(self, allocation: Allocation) -> None:
        self._live.remove(allocation)
        self._just_freed.append(allocation)

    def pass_barrier(self) -> None:
        self._just_freed = []

    @property
    def untouched_room(self) -> int:
        return self.capacity - round_up(self.peak, 1024)

    @property
    def room(self) -> int:
        """A size that is sure to fit."""
        top = max((each.start + each.size for each in self._live), default=0)
        return self.capacity - round_up(top, 1024)
