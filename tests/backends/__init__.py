"""The back ends that one test can run on. Each takes host arrays, so a test never mentions a device."""

from dataclasses import dataclass
from functools import cache

from tegula.driver.cuda.device import cuda_device, cuda_devices
from tegula.runtime import devices
from tegula.runtime.interpreted import staged

HOST = ("interpreter", "cpu", "avx2", "amx", "neon")
ON_GPU = ("gpu", "gpu80")
NAMES = (*HOST, "emulator", "emulator80", *ON_GPU)


def has_gpu():
    return bool(cuda_devices())


class StagedGpu:
    """The first GPU, with host arrays copied to it before each launch and back after."""

    needs_arrays = True

    def __init__(self, target=None):
        self.gpu = cuda_device(0)
        self.target = target or self.gpu.target

    def __getattr__(self, name):
        return getattr(self.gpu, name)

    def load(self, artifact):
        on_gpu = self.gpu.load(artifact)
        written = frozenset(index for index, argument in enumerate(artifact.arguments) if argument.written)

        def launch(x, y, z, stream, *numbers, arrays):
            with staged(arrays, numbers, written, self.gpu.allocate, lambda *move: self.gpu.copy(*move, 0)) as moved:
                launched = on_gpu(x, y, z, 0, *moved)
                self.gpu.synchronize(0)
            return launched

        return launch


@cache
def device_named(name):
    if name == "interpreter":
        return devices.interpreter(None)
    if name == "amx":
        from tests.backends.cpu.simulation import device_for

        return device_for("cpu:amx")
    if name == "neon":
        from tests.backends.cpu.qemu import QemuCpu

        return QemuCpu()
    if name in HOST:
        from tegula.driver.cpu.device import cpu_device

        return cpu_device() if name == "cpu" else cpu_device("cpu:avx2")
    if name in ON_GPU:
        return StagedGpu("sm_80" if name == "gpu80" else None)
    from tests.emulator.device import emulated_device

    return emulated_device("sm_80" if name == "emulator80" else "sm_90a")


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return device_named(self.name)

    @property
    def target(self):
        return self.device.target

    @property
    def is_cuda(self):
        return self.name not in HOST
