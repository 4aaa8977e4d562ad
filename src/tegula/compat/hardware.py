"""Triton's ways of asking about the device: `driver.active`, and the peak rates in `triton.testing`.

Triton has one active driver, while Tegula finds the device from each launch's arguments. The answers here are about the
current GPU if the program can use one, and about the CPU otherwise.
"""

import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tegula import testing
from tegula.compat.unsupported import Partial
from tegula.driver import devices
from tegula.driver.cuda.device import cuda_device
from tegula.driver.streams import current_stream
from tegula.errors import DeviceError
from tegula.language.target_info import GPUTarget, current_target
from tegula.runtime.devices import active_gpu

_ATTRIBUTES = {
    "sm_clock_rate": "CLOCK_RATE",
    "mem_clock_rate": "MEMORY_CLOCK_RATE",
    "mem_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
}
# Clients size their tiles by the shared memory. A CPU has none, and gives a figure near that of a core's L2 cache.
_CPU_TILE_BYTES = 1 << 20
_REGISTERS = 65536


def _on_gpu() -> bool:
    return active_gpu() is not None


class ActiveDriver(Partial):
    triton_name = "triton.runtime.driver.active"

    @property
    def utils(self) -> "ActiveDriver":
        return self

    @staticmethod
    def is_active() -> bool:
        return True

    def get_current_device(self) -> int:
        return gpu.index if (gpu := active_gpu()) else 0

    def get_current_stream(self, index: int | None = None) -> int:
        if not _on_gpu():
            return 0
        index = self.get_current_device() if index is None else index
        if stream := current_stream(cuda_device(index)):
            return stream
        torch = sys.modules.get("torch")
        return torch.cuda.current_stream(index).cuda_stream if torch else 0

    def get_current_target(self) -> GPUTarget:
        return current_target()

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", self.get_current_device()) if _on_gpu() else torch.device("cpu")

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda if _on_gpu() else torch.cpu

    def get_benchmarker(self) -> Callable[..., Any]:
        return testing.do_bench

    def get_device_properties(self, index: int | None = None) -> dict[str, int]:
        if not _on_gpu():
            sizes = {"multiprocessor_count": devices()[-1].processors, "max_shared_mem": _CPU_TILE_BYTES, "warpSize": 1}
            return {**sizes, "max_num_regs": _REGISTERS}
        gpu = cuda_device(self.get_current_device() if index is None else index)
        sizes = {"multiprocessor_count": gpu.processors, "max_shared_mem": gpu.shared_bytes, "warpSize": 32}
        call = gpu.context.call
        handle = gpu.context.call("cuDeviceGet", gpu.index)
        for key, name in _ATTRIBUTES.items():
            attribute = getattr(gpu.context.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            sizes[key] = int(call("cuDeviceGetAttribute", attribute, handle))
        return {**sizes, "max_num_regs": _REGISTERS}


ACTIVE = ActiveDriver()


class Drivers(Partial):
    triton_name = "triton.runtime.driver"
    active = default = ACTIVE


def _gpu_properties(index: int | None) -> dict[str, int]:
    if not _on_gpu():
        raise DeviceError("peak rates are known only for NVIDIA GPUs, and there is none to use")
    return ACTIVE.get_device_properties(index)


def get_dram_gbps(device: int | None = None) -> float:
    properties = _gpu_properties(device)
    return 2 * properties["mem_clock_rate"] * properties["mem_bus_width"] / 8 / 1e6


def get_max_tensorcore_tflops(dtype: Any, clock_rate: float, device: int | None = None) -> float:
    """At `clock_rate` kHz and an A100's 2048 float16 operations a cycle, which clients' cost models are fitted to."""
    return _gpu_properties(device)["multiprocessor_count"] * 4096 / dtype.itemsize * clock_rate * 1e-9


def get_max_simd_tflops(dtype: Any, clock_rate: float, device: int | None = None) -> float:
    return _gpu_properties(device)["multiprocessor_count"] * 512 / dtype.itemsize * clock_rate * 1e-9


def nvsmi(attrs: Sequence[str]) -> list[int]:
    """The first GPU's answers to nvidia-smi's queries, such as "clocks.max.sm"."""
    command = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits"]
    try:
        return [int(field) for field in subprocess.check_output(command, text=True).split(",")]
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise DeviceError(f"nvidia-smi gave no integers for {', '.join(attrs)}: {error}") from None
