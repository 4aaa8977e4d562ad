"""The processor as a device. A launch runs its whole grid before it returns.

Unless it is brief, it releases the GIL, and Python's signal handlers run meanwhile. One that raises stops it.
"""

import contextlib
import ctypes
import platform
import struct
from functools import cache, partial
from typing import Any

from tegula.backends.artifact import Artifact
from tegula.backends.cpu import abi
from tegula.backends.cpu.machine import MACHINES, host_machine, machine_for, runs_here
from tegula.backends.cpu.native import link
from tegula.driver.cpu.threads import THREADS
from tegula.driver.device import Launch
from tegula.errors import DeviceError, LaunchError
from tegula.ir.types import element_named

_ALIGNMENT = 256
_FASTCALL = 0x80
_BRIEF_WORK = 1 << 12  # about a microsecond


class CpuDevice:
    def __init__(self, target: str) -> None:
        self.target, self.name = target, _model()

    def __repr__(self) -> str:
        return f"<CPU {self.name}>"

    @property
    def processors(self) -> int:
        return THREADS.count

    @processors.setter
    def processors(self, count: int | None) -> None:
        THREADS.count = count

    def load(self, artifact: Artifact) -> Launch:
        number = artifact.resources.get("machine", -1)
        machine = MACHINES[number] if 0 <= number < len(MACHINES) else None
        if not machine or not runs_here(machine):
            raise DeviceError(
                f"this kernel was compiled for {f'cpu:{machine.name}' if machine else artifact.target}, which this "
                f"processor cannot run. Compile it for cpu:{host_machine().name}."
            )
        pool = THREADS.functions()
        function = link(artifact.code, [artifact.symbol], {"tegula_poll": pool["tegula_poll"]})[artifact.symbol]
        floats = bytes(element_named(argument.type).is_float for argument in artifact.arguments)
        scratch, work = artifact.resources["scratch"], artifact.resources["work"]
        brief_programs = _BRIEF_WORK // max(work, 1) if artifact.resources.get("bounded") else 0
        described = struct.pack("2Qq2Q", function, scratch, work, len(floats), brief_programs) + floats
        make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        report = partial(_fail, artifact.messages, len(floats), scratch)
        launch: Launch = make(("PyCFunction_NewEx", ctypes.pythonapi))(
            _method(pool["tegula_launch"]), (report, described), None
        )
        return launch

    def allocate(self, size: int) -> tuple[int, Any]:
        try:
            memory = ctypes.create_string_buffer(size + _ALIGNMENT)
        except (MemoryError, OverflowError):
            raise DeviceError(f"there is not enough memory for {size:,} bytes") from None
        return -(-ctypes.addressof(memory) // _ALIGNMENT) * _ALIGNMENT, memory

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(destination, source, size)

    def synchronize(self, stream: int) -> None:
        pass


def cpu_device(target: str = "cpu") -> CpuDevice:
    """The device, compiling for this processor or for the level of it that the target names."""
    return _device(target)


@cache
def _device(target: str) -> CpuDevice:
    if target != "cpu":
        machine_for(target)
    return CpuDevice(target)


def _model() -> str:
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.processor() or platform.machine()


@cache
def _method(function: int) -> Any:
    """A PyMethodDef that is never freed, since builtins that point to it may outlive this module."""
    name = ctypes.create_string_buffer(b"launch")
    method = (ctypes.c_uint64 * 4)(ctypes.addressof(name), function, _FASTCALL, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, method)))
    return method


def _fail(messages: tuple[str, ...], count: int, scratch: int, header: bytes) -> bool:
    """Raises the failure, unless it is only that the general variant must run."""
    if not header:
        raise LaunchError(f"this kernel takes a grid, a stream and {count} arguments")
    x, y, z, failure, program = struct.unpack("4iq", header)
    if failure == abi.GUARD_BROKEN:
        return False
    if failure == abi.NO_MEMORY:
        raise LaunchError(
            f"there is not enough memory for {scratch:,} bytes of tiles on each thread. Use smaller tiles."
        )
    if failure == abi.NOT_RESIDENT:
        raise LaunchError(
            f"the programs of the grid {(x, y, z)} must run at once, and there cannot be a thread for each. The limit "
            f"is {abi.MOST_RESIDENT}, or less where the system allows fewer threads. Use a smaller grid."
        )
    raise LaunchError(f"{messages[failure - 1]}\nIn program ({program % x}, {program // x % y}, {program // x // y}).")
