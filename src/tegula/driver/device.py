"""What the runtime needs from anything that runs kernels: the CPU, a GPU, or a stand-in for one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import memmove
from typing import Any, Protocol, TypeAlias

import numpy as np

from tegula.backends.artifact import Artifact

# launch(x, y, z, stream, *arguments): the grid's sides, all positive; a stream handle, which a CPU ignores; and the
# artifact's arguments as Python numbers, with addresses for pointers. It returns False, having done nothing, where one
# of the artifact's guards fails.
Launch: TypeAlias = Callable[..., bool]


class Launcher(ABC):
    """A `Launch` whose native form takes tens of milliseconds to load, which a kernel that runs once can skip."""

    @property
    @abstractmethod
    def native(self) -> Launch: ...

    @abstractmethod
    def launch_in_python(self, *numbers: Any) -> bool: ...

    def __call__(self, *numbers: Any) -> bool:
        return self.native(*numbers)


class Device(Protocol):
    @property
    def name(self) -> str:
        """The hardware's name, which keys tuning and benchmark results."""

    @property
    def target(self) -> str:
        """What kernels are compiled for: "cpu", "sm_80", "sm_90a"."""

    @property
    def processors(self) -> int:
        """Multiprocessors on a GPU, threads on a CPU."""

    def load(self, artifact: Artifact) -> Launch: ...

    def allocate(self, size: int) -> tuple[int, Any]:
        """The address of `size` bytes, aligned to 256, and an object that frees them when it is dropped."""

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        """Copies bytes between this device's addresses and the host's, in any direction, and waits for it."""

    def synchronize(self, stream: int) -> None: ...


def copy_bytes(home: Device | None, destination: int, source: int, size: int, stream: int) -> None:
    """Between any two of the host and the device, if there is one."""
    if home:
        home.copy(destination, source, size, stream)
    else:
        memmove(destination, source, size)


def read_bytes(home: Device | None, start: int, stop: int, stream: int) -> np.ndarray:
    contents = np.empty(stop - start, np.uint8)
    if contents.size:
        copy_bytes(home, contents.ctypes.data, start, contents.size, stream)
    return contents
