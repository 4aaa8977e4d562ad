"""Finds room for the buffers through which TMA's stores leave. All of a kernel's stores share them.

A team is the threads that stage their parts together: one warpgroup, or the whole block.
"""

from typing import NamedTuple

from tegula.backends.cuda.memory.allocation import Allocation, SharedMemory
from tegula.backends.cuda.memory.buffers import SWIZZLE_PERIOD
from tegula.ir.nodes import Kernel, Op

_MODEST_BYTES = 32 * 1024  # where more could cost a block on each multiprocessor, or a later op its room
_FEWEST_BYTES = 4 * 1024  # in which hardly any part fits


class StagingArea(NamedTuple):
    start: int = 0
    size: int = 0  # for each team


class Staging:
    def __init__(self, kernel: Kernel, memory: SharedMemory) -> None:
        self.ops = list(kernel.body.walk())
        self.memory = memory
        self.areas: dict[
            int, StagingArea
        ] = {}  # by the number of teams, since one thread waits for all of a team's stores

    def room(self, store: Op, teams: int, repeated: bool) -> int:
        """The bytes that each team may have."""
        memory = self.memory
        room = memory.room if self._recycles(repeated) else memory.untouched_room
        later = self.ops[self.ops.index(store) + 1 :]
        is_last = not any(value.shape for op in later for value in op.operands)
        is_alone = 2 * (memory.peak + _MODEST_BYTES) > memory.capacity  # on its multiprocessor
        if not (is_last and is_alone):
            room = min(room, _MODEST_BYTES)
        return max(room // teams, self.areas.get(teams, StagingArea()).size)

    def reserve(self, store: Op, teams: int, size: int, repeated: bool) -> Allocation | None:
        """Makes the teams' area that large. Gives what must be claimed, if it may have had an earlier use."""
        if self.areas.get(teams, StagingArea()).size >= size:
            return None
        recycles = self._recycles(repeated)
        made = self.memory.allocate(teams * size, SWIZZLE_PERIOD, "a store's staging", store.location, not recycles)
        self.areas[teams] = StagingArea(made.start, size)
        return made if recycles else None

    def _recycles(self, repeated: bool) -> bool:
        """Using a ring's memory again costs a barrier. That pays where it may leave room for another block.

        Nor is there a choice where the rings have taken all.
        """
        is_persistent = any(op.name == "each_program" for op in self.ops)
        pays = 2 * self.memory.peak < self.memory.capacity or self.memory.untouched_room < _FEWEST_BYTES
        return pays and not (repeated or is_persistent)
