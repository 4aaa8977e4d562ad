"""The host's memory, as far as a launch may touch it. No address is used before it has been checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from tegula.backends.interpreter.races import History
from tegula.backends.interpreter.values import NO_ORIGIN, Array, Fault, OutOfBounds


@dataclass(frozen=True)
class Extent:
    """The bytes that an array argument spans, from `start` up to `stop`."""

    name: str
    start: int
    stop: int
    writable: bool = True


class CheckedExtent:
    """An extent, with views of it, and the history of its accesses if programs could race there."""

    def __init__(self, extent: Extent, pointer: int, history: History | None) -> None:
        self.extent = extent
        self.history = history
        self.pointer = pointer  # what messages count elements from
        self.base = extent.start & -8
        self.views: dict[int, Array] = {}

    def view(self, size: int) -> Array:
        """Unsigned integers of `size` bytes, from `base` on."""
        if size not in self.views:
            shape = ((self.extent.stop - self.base) // size,)
            interface = {"data": (self.base, False), "shape": shape, "typestr": np.dtype(f"u{size}").str, "version": 3}
            self.views[size] = np.asarray(SimpleNamespace(__array_interface__=interface))
        return self.views[size]

    def describe(self, address: int, size: int) -> str:
        return (
            f"{self.extent.name}[{(address - self.pointer) // size}]" if self.extent.name else f"address {address:#x}"
        )

    def check(self, addresses: Array, lanes: Array, size: int, writing: bool) -> None:
        extent = self.extent
        verb = "writes" if writing else "reads"

        def refuse(wrong: Array, reason: str, advice: str, kind: type[Fault] = Fault) -> Fault:
            first = int(wrong.argmax())
            return kind(f"{verb} {self.describe(int(addresses[first]), size)}, {reason}", advice, int(lanes[first]))

        if addresses.min() < extent.start or addresses.max() > extent.stop - size:
            low = (extent.start - self.pointer) // size
            high = (extent.stop - self.pointer) // size - 1
            span = f"spans the elements from {low} to {high}" if high >= low else "is empty"
            advice = f"{extent.name or 'The memory there'} {span}. Correct the offset, or mask the access."
            outside = (addresses < extent.start) | (addresses > extent.stop - size)
            raise refuse(outside, "which is out of bounds", advice, OutOfBounds)
        if np.bitwise_or.reduce(addresses) % size:
            raise refuse(addresses % size != 0, "which is misaligned", f"The address must be a multiple of {size}.")
        if writing and not extent.writable:
            raise refuse(np.True_, "which is read-only", "Pass a writable array.")


class CheckedMemory:
    def __init__(self, extents: Sequence[Extent], contested: bool) -> None:
        self.contested = contested  # whether there are several programs
        self.areas = [CheckedExtent(extent, extent.start, None) for extent in extents]
        self.mappings: list[CheckedExtent] = []
        # A sum over all changes so far. It takes an earlier value again when the memory does, as after lock and unlock.
        self.fingerprint = 0

    def bind(self, address: int, position: int) -> int:
        """The origin of the pointer parameter at a position among the pointers."""
        holders = [index for index, area in enumerate(self.areas) if area.extent.start <= address <= area.extent.stop]
        if not holders:
            return NO_ORIGIN
        origin = min(holders, key=lambda index: (index != position, address == self.areas[index].extent.stop))
        self.areas[origin].pointer = address
        return origin

    def watch(self, written: set[int] | None) -> None:
        """Keeps a history for each run of overlapping extents of which one may be written."""
        runs: list[list[int]] = []
        stop = 0
        for index, area in sorted(enumerate(self.areas), key=lambda pair: pair[1].extent.start):
            if not runs or area.extent.start >= stop:
                runs.append([])
            runs[-1].append(index)
            stop = max(stop, area.extent.stop)
        for run in runs:
            if self.contested and (written is None or written.intersection(run)):
                areas = [self.areas[index] for index in run]
                history = History(areas[0].base, max(area.extent.stop for area in areas))
                for area in areas:
                    area.history = history

    def split(self, addresses: Array, origin: Array, lanes: Array) -> Iterator[tuple[CheckedExtent, Any]]:
        """The areas that the pointers belong to, each with an index that picks its pointers."""
        if type(origin) is int and origin != NO_ORIGIN:
            yield self.areas[origin], slice(None)
            return
        origins = np.broadcast_to(origin, addresses.shape)
        left = np.ones(addresses.shape, bool)
        while left.any():
            first = int(left.argmax())
            chosen = left & (origins == origins[first])
            if origins[first] == NO_ORIGIN:
                area = self._holder(int(addresses[first]), int(lanes[first]))
                chosen &= (addresses >= area.extent.start) & (addresses < area.extent.stop)
            else:
                area = self.areas[origins[first]]
            yield area, chosen
            left &= ~chosen

    def _holder(self, address: int, lane: int) -> CheckedExtent:
        """Where a pointer that was made from an integer points: into an argument, or else into the process."""
        for area in (*self.areas, *self.mappings):
            if area.extent.start <= address < area.extent.stop:
                return area
        for extent in _mappings():
            if extent.start <= address < extent.stop:
                history = History(extent.start, extent.stop) if self.contested else None
                self.mappings.append(CheckedExtent(extent, extent.start, history))
                return self.mappings[-1]
        advice = "The pointer was made from an integer. Check that integer, and that its array is still alive."
        raise OutOfBounds(f"uses address {address % 2**64:#x}, which is in no array that can be found", advice, lane)

    def note_change(self, addresses: Array, old: Array, new: Array) -> None:
        def digest(bits: Array) -> int:
            mixed = addresses.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + bits
            for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
                mixed = (mixed ^ mixed >> 29) * np.uint64(factor)
            return int(mixed.sum())

        self.fingerprint = (self.fingerprint + digest(new) - digest(old)) % 2**64


def _mappings() -> Iterator[Extent]:
    """The process's readable memory. Where the system does not list it, only arguments can be reached."""
    listing = Path("/proc/self/maps")
    if not listing.exists():
        return
    for line in listing.read_bytes().splitlines():
        span, rights, *_, name = line.split()
        if rights.startswith(b"r") and not name.startswith((b"[v", b"/dev/nvidia")):  # reading these can fault
            start, stop = (int(bound, 16) for bound in span.split(b"-"))
            yield Extent("", start, stop, b"w" in rights)
