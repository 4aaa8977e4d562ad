"""What the runtime needs from anything that runs kernels: the CPU, a GPU, or a stand-in for one."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from tegula.backends.artifact import Artifact
from tegula.errors import DeviceError

# launch(x, y, z, stream, *arguments): the grid's sides, all positive; a stream handle, which a CPU ignores; and the
# artifact's arguments as Python numbers, with addresses for pointers. It returns False, having done nothing, where one
# of the artifact's guards fails.
Launch: TypeAlias = Callable[..., bool]
ALIGNMENT = 256  # of what a device allocates


class Launcher(ABC):
    """A `Launch` whose native form takes tens of milliseconds to load, which a kernel that runs once can skip."""

    @property
    @abstractmethod
    def native(self) -> Launch: ...

    @abstractmethod
    def launch_in_python(self, *numbers: Any) -> bool: ...

    def __call__(self, *numbers: Any) -> bool:
        return self.native(*numbers)


class Device(ABC):
    """The defaults suit one that works in the host's memory, and has finished each launch when that returns."""

    name: str  # the hardware's, which keys tuning and benchmark results
    target: str  # what kernels are compiled for: "cpu", "sm_80", "sm_90a"
    processors: int  # multiprocessors on a GPU, threads on a CPU
    needs_arrays = False  # whether its launches take the keyword `arrays`, since addresses alone do not give bounds

    @abstractmethod
    def load(self, artifact: Artifact) -> Launch: ...

    def allocate(self, size: int) -> tuple[int, Any]:
        """The address of `size` bytes, and an object that frees them when it is dropped."""
        try:
            memory = ctypes.create_string_buffer(size + ALIGNMENT)
        except (MemoryError, OverflowError):
            raise DeviceError(f"there is not enough memory for {size:,} bytes") from None
        return -(-ctypes.addressof(memory) // ALIGNMENT) * ALIGNMENT, memory

    def copy_async(self, destination: int, source: int, size: int, stream: int) -> None:
        """Copies bytes between this device's addresses and the host's, in any direction, in the stream's order."""
        ctypes.memmove(destination, source, size)

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        """The same, and waits for it."""
        self.copy_async(destination, source, size, stream)
        self.synchronize(stream)

    def synchronize(self, stream: int) -> None:  # noqa: B027
        """Waits until everything in the stream has finished."""

    def is_capturing(self, stream: int) -> bool:
        """Whether work on the stream goes into a CUDA graph, in which case nothing may be timed or waited for."""
        return False

    def beside_capture(self) -> AbstractContextManager[None]:
        """Inside it, allocating or waiting for one stream does not spoil a graph's capture from another."""
        return nullcontext()


def copy_bytes(home: Device | None, destination: int, source: int, size: int, stream: int) -> None:
    """Between any two of the host and the device, if there is one."""
    if home:
        home.copy(destination, source, size, stream)
    else:
        ctypes.memmove(destination, source, size)


def read_bytes(home: Device | None, start: int, stop: int, stream: int) -> np.ndarray:
    contents = np.empty(stop - start, np.uint8)
    if contents.size:
        copy_bytes(home, contents.ctypes.data, start, contents.size, stream)
    return contents
