"""The processor as a device. A launch runs its whole grid before it returns.

Unless it is brief, it releases the GIL, and Python's signal handlers run meanwhile. One that raises stops it.
"""

import contextlib
import platform
from functools import cache

from tegula.backends.artifact import Artifact
from tegula.backends.cpu.machine import MACHINES, host_machine, lacking, machine_for
from tegula.driver.cpu.launcher import CpuLauncher
from tegula.driver.cpu.threads import THREADS
from tegula.driver.device import Device, Launch
from tegula.errors import DeviceError


class CpuDevice(Device):
    def __init__(self, target: str) -> None:
        if target != "cpu":
            machine_for(target)  # which refuses an unknown one
        self.target = target
        self.name = _model()

    def __repr__(self) -> str:
        return f"<CPU {self.name}>"

    @property
    def processors(self) -> int:
        return THREADS.count

    @processors.setter
    def processors(self, count: int | None) -> None:
        THREADS.count = count

    def threads_in_use(self) -> int:
        return THREADS.in_use()

    def load(self, artifact: Artifact) -> Launch:
        number = artifact.resources.get("machine", -1)
        machine = MACHINES[number] if 0 <= number < len(MACHINES) else None
        if reason := lacking(machine) if machine else "this release does not know that target":
            raise DeviceError(
                f"this kernel was compiled for {f'cpu:{machine.name}' if machine else artifact.target}, which this "
                f"processor cannot run: {reason}. Compile it for cpu:{host_machine().name}."
            )
        return CpuLauncher(artifact)


_device = cache(CpuDevice)


def cpu_device(target: str = "cpu") -> CpuDevice:
    """The device, compiling for this processor or for the level of it that the target names."""
    return _device(target)


def _model() -> str:
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.processor() or platform.machine()
