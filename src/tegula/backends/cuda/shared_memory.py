"""Hands out a block's shared memory in program order, and says when memory may still be in use by slower threads."""

from dataclasses import dataclass

from tegula.backends.cuda.shared_tiles import round_up
from tegula.errors import OutOfResources
from tegula.ir.location import Location


class SharedMemoryFull(OutOfResources):
    """The same kernel might fit with shallower rings."""


@dataclass(frozen=True, eq=False)
class Allocation:
    start: int
    size: int
    purpose: str
    location: Location
    recycled: bool


class SharedMemory:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.peak = 0
        self._live: list[Allocation] = []
        self._all: list[Allocation] = []

    def allocate(
        self, size: int, alignment: int, purpose: str, location: Location, untouched: bool = False
    ) -> Allocation:
        """The lowest free range. An `untouched` one has had no earlier use, as what works asynchronously needs."""
        start = 0
        for other in sorted(self._all if untouched else self._live, key=lambda each: each.start):
            if start + size <= other.start:
                break
            start = max(start, round_up(other.start + other.size, alignment))
        recycled = any(other.start < start + size and start < other.start + other.size for other in self._all)
        allocation = Allocation(start, size, purpose, location, recycled)
        self._live.append(allocation)
        self._all.append(allocation)
        self.peak = max(self.peak, start + size)
        if self.peak > self.capacity:
            listed = [f"  {each.size} bytes for {each.purpose} at {each.location}" for each in self._live]
            message = f"the tiles need {self.peak} bytes of shared memory, and the GPU has {self.capacity}"
            raise SharedMemoryFull(location.report(message, "\n".join([*listed, "Use smaller tiles."])))
        return allocation

    def free(self, allocation: Allocation) -> None:
        self._live.remove(allocation)

    @property
    def untouched_room(self) -> int:
        return self.capacity - round_up(self.peak, 1024)

    @property
    def room(self) -> int:
        """A size that is sure to fit."""
        return self.capacity - round_up(max((each.start + each.size for each in self._live), default=0), 1024)
