"""Private copies of the memory that a tuner's trials write, so that no trial touches the caller's arrays.

What is copied is a whole storage, since a kernel may take a view as a base pointer and reach beyond it. Every array in
that storage moves by the same multiple of a page. So strides, alignment and overlaps stay, and the same variant runs.
"""

import ctypes
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tegula.driver.device import Device
from tegula.errors import DeviceError
from tegula.ir.types import SCALARS
from tegula.runtime.arrays import ArrayView, view_of
from tegula.runtime.interpreted import merged
from tegula.runtime.launch.plan import ReadyLaunch
from tegula.runtime.tuning.tuner import Untimeable

_PAGE = 4096


def storage_of(view: ArrayView) -> tuple[int, int]:
    return view.adapter.storage(view)


def _number_in(path: str, pattern: str) -> int:
    return int(re.findall(pattern, Path(path).read_text(), re.MULTILINE)[0])


def _room_on_host() -> float:
    """The bytes that may be filled. Linux grants more than that, and then kills the process that uses them."""
    room = float("inf")
    with suppress(OSError, IndexError):  # a file may be absent, or set no limit
        room = _number_in("/proc/meminfo", r"^MemAvailable: +(\d+)") << 10
        limit = _number_in("/sys/fs/cgroup/memory.max", r"^(\d+)")
        room = min(room, limit - _number_in("/sys/fs/cgroup/memory.stat", r"^anon (\d+)"))
    return room


@dataclass(eq=False)
class Copy:
    """A run of the caller's bytes, and as many in a private block."""

    start: int
    size: int
    home: Device | None
    block: Any
    offset: int  # in the block
    shift: int  # from an address of the caller's to the same byte here

    @staticmethod
    def of(start: int, stop: int, like: ArrayView) -> "Copy":
        """Its contents are undefined until it is refreshed."""
        size = stop - start + _PAGE
        try:
            block = like.adapter.empty(like, (size,), SCALARS["u8"]) if like.device else np.empty(size, np.uint8)
        except (DeviceError, MemoryError, RuntimeError):  # PyTorch raises the last
            raise Untimeable(f"there is no room for a copy of {stop - start:,} bytes") from None
        address = view_of(block, "copy").address
        offset = (start - address) % _PAGE
        return Copy(start, stop - start, like.device, block, offset, address + offset - start)

    def stands_for(self, address: int) -> bool:
        return 0 <= address - self.start < self.size

    def refresh(self, stream: int) -> None:
        """Takes the caller's contents. The host does not wait for a GPU, so a graph may capture this."""
        self._transfer(self.start + self.shift, self.start, stream)

    def write_back(self, stream: int) -> None:
        self._transfer(self.start, self.start + self.shift, stream)

    def _transfer(self, destination: int, source: int, stream: int) -> None:
        if self.home:
            self.home.copy_async(destination, source, self.size, stream)
        else:
            ctypes.memmove(destination, source, self.size)


class PrivateCopies:
    """`reach` gives the memory that may be accessed through a view."""

    def __init__(self, reach: Callable[[ArrayView], tuple[int, int]] = storage_of) -> None:
        self.copies: list[Copy] = []
        self._reach = reach

    def add(self, wanted: Iterable[ArrayView], beside: Iterable[ArrayView] = ()) -> None:
        """Makes room for the wanted arrays, and for those beside them that share their memory."""
        missing = [view for view in wanted if self.find(view.address) is None]
        if not missing:
            return
        runs = {}
        for start, stop in merged([self._reach(view) for view in (*missing, *beside)]):
            if inside := [view for view in missing if start <= view.address < stop]:
                runs[start, stop] = inside[0]
        needed = sum(stop - start for (start, stop), like in runs.items() if not like.device)
        if needed > _room_on_host() / 2:  # the rest of the program needs some too
            raise Untimeable(f"there is no room for a copy of {needed:,} bytes")
        self.copies += [Copy.of(*run, like) for run, like in runs.items()]

    def find(self, address: int) -> Copy | None:
        """The copy that holds the address, or that stands for it."""
        for copy in self.copies:
            if copy.stands_for(address) or copy.stands_for(address - copy.shift):
                return copy
        return None

    def twin(self, array: Any) -> Any:
        """An array of the same kind in the copy, or the array itself if there is no copy or can be no such array."""
        if not self.copies:
            return array
        view = view_of(array, "array")
        copy = self.find(view.address)
        moved = copy and view.adapter.moved(view, copy.block, copy.offset + view.address - copy.start)
        return array if moved is None else moved

    def moved(self, launch: ReadyLaunch) -> ReadyLaunch:
        """The same launch on the copies. It is valid while they are alive."""
        numbers = list(launch.numbers)
        arrays = []
        for array in launch.arrays:
            shift = next((copy.shift for copy in self.copies if copy.stands_for(array.view.address)), 0)
            numbers[array.index] += shift
            view = array.view._replace(address=array.view.address + shift)
            storage = array.storage[0] + shift, array.storage[1] + shift
            arrays.append(
                array._replace(view=view, start=array.start + shift, stop=array.stop + shift, storage=storage)
            )
        return replace(launch, numbers=numbers, arrays=arrays)
