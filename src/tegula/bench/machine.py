"""The device under test: its arrays, its threads, the peers that are installed, and a description of it all."""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import math
import os
import platform
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tegula.driver import Buffer
from tegula.driver.cuda.device import CudaDevice
from tegula.driver.device import Device
from tegula.errors import DeviceError
from tegula.ir.dtypes import dtype_named
from tegula.version import VERSION

_PACKAGES = ("numpy", "llvmlite", "torch", "triton", "cuda-bindings", "nvidia-cuda-nvrtc")
_BUS_ID_BYTES = 32
_MULTIPROCESSOR_CLOCK = 1  # NVML_CLOCK_SM, whose name differs between releases of cuda-bindings
_BLAS_THREAD_SETTERS = (
    "scipy_openblas_set_num_threads64_",
    "openblas_set_num_threads64_",
    "openblas_set_num_threads",
    "MKL_Set_Num_Threads",
)


def versions() -> dict[str, str]:
    """The versions of Tegula, Python, and those dependencies and peers that are installed."""
    found = {"tegula": VERSION, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):
        return None


def _set_numpy_threads(count: int) -> None:
    # A symbol is also looked up in a library's dependencies, and one of those is the BLAS.
    core = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    for name in _BLAS_THREAD_SETTERS:
        if hasattr(core, name):
            getattr(core, name)(count)
            return


class BenchMachine:
    """Arrays are NumPy's on a CPU. On a GPU they are PyTorch's, which the peers need, or else Buffers."""

    def __init__(self, device: Device, seed: int = 0) -> None:
        self.device: Any = device
        self.gpu = device.target != "cpu"
        self.processors = device.processors
        self.index = getattr(device, "index", 0)
        self.place = f"cuda:{self.index}" if self.gpu else "cpu"  # PyTorch's name for it
        self.seed = seed  # of the data, and of the work that a suite draws
        self._random = np.random.default_rng(seed)

    @functools.cached_property
    def torch(self) -> Any:
        """PyTorch, if it is installed and can use the device."""
        torch = _installed("torch")
        return torch if torch and (not self.gpu or torch.cuda.is_available()) else None

    @functools.cached_property
    def triton(self) -> Any:
        """Triton itself, if it is installed: the alias that tegula.compat installs is no peer."""
        return _installed("triton") if "triton" in versions() else None

    @functools.cached_property
    def jax_device(self) -> Any:
        """JAX's name for the device, if it is installed and can use it."""
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it would leave the others no memory
        with contextlib.suppress(RuntimeError, IndexError):
            if jax := _installed("jax"):
                return jax.devices("cuda")[self.index] if self.gpu else jax.devices("cpu")[0]
        return None

    def megahertz(self) -> int | None:
        """The multiprocessors' clock just now, where NVML tells it."""
        if not isinstance(self.device, CudaDevice) or not (nvml := _installed("cuda.bindings.nvml")):
            return None
        with contextlib.suppress(nvml.NvmlError, DeviceError, RuntimeError):
            nvml.init_v2()
            # NVML has its own order of the GPUs.
            context = self.device.context
            bus = context.call("cuDeviceGetPCIBusId", _BUS_ID_BYTES, context.call("cuDeviceGet", self.index))
            handle = nvml.device_get_handle_by_pci_bus_id_v2(bus.partition(b"\0")[0].decode())
            return nvml.device_get_clock_info(handle, _MULTIPROCESSOR_CLOCK)
        return None

    @property
    def tensors(self) -> bool:
        return self.gpu and self.torch is not None

    @property
    def math(self) -> Any:
        """The module whose functions apply to what `exact` returns."""
        return self.torch if self.tensors else np

    @contextlib.contextmanager
    def selected(self, threads: int | None = None) -> Iterator[None]:
        """Points the peers at the GPU, or gives every library the same number of CPU threads."""
        if self.gpu:
            with self.torch.cuda.device(self.index) if self.tensors else contextlib.nullcontext():
                yield
            return
        before = self.processors
        torch_threads = self.torch and self.torch.get_num_threads()
        self._set_threads(threads or before)
        try:
            yield
        finally:
            self._set_threads(before)
            if self.torch:
                self.torch.set_num_threads(torch_threads)
            self.device.processors = None  # it follows PyTorch and the environment again

    def _set_threads(self, count: int) -> None:
        self.processors = self.device.processors = count
        _set_numpy_threads(count)
        if self.torch:
            self.torch.set_num_threads(count)

    def hardware(self) -> str:
        unit = "multiprocessor" if self.gpu else "thread"
        plural = "" if self.processors == 1 else "s"
        return f"{self.device.name}, {self.processors} {unit}{plural}"

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        if self.tensors:
            return self.torch.empty(tuple(shape), dtype=getattr(self.torch, dtype), device=self.place)
        if self.gpu:
            return Buffer(shape, dtype_named(dtype), self.device)
        # NumPy aligns to 16 bytes and PyTorch to 64. Rows that straddle cache lines would slow every entrant.
        size = math.prod(shape) * dtype_named(dtype).itemsize
        memory = np.empty(size + 64, np.uint8)
        return memory[-memory.ctypes.data % 64 :][:size].view(dtype_named(dtype)).reshape(shape)

    def write(self, array: Any, values: Any) -> Any:
        """Fills the array from a number, a NumPy array, or the like of what `exact` returns."""
        if isinstance(array, Buffer):
            array.write(values)
        elif isinstance(array, np.ndarray):
            array[...] = values
        else:
            array.copy_(self.torch.as_tensor(values))
        return array

    def normal(self, shape: Sequence[int], dtype: str, scale: float = 1.0) -> Any:
        if self.tensors:
            generator = self.torch.Generator(self.place).manual_seed(int(self._random.integers(2**31)))
            values = self.torch.randn(tuple(shape), device=self.place, generator=generator)
        else:
            values = self._random.standard_normal(shape, np.float32)
        return self.write(self.empty(shape, dtype), values * scale)

    def matrix(self, rows: int, columns: int, dtype: str, *, transposed: bool = False, scale: float = 1.0) -> Any:
        """A normally distributed matrix, stored by columns if `transposed`."""
        if transposed:
            return self.transpose(self.normal((columns, rows), dtype, scale))
        return self.normal((rows, columns), dtype, scale)

    def transpose(self, matrices: Any) -> Any:
        rank = len(matrices.shape)
        return self.permute(matrices, (*range(rank - 2), rank - 1, rank - 2))

    def permute(self, array: Any, order: Sequence[int]) -> Any:
        return array.permute(*order) if self.tensors else array.transpose(*order)

    def exact(self, array: Any) -> Any:
        """A float64 copy."""
        if self.tensors and self.torch.is_tensor(array):
            return array.detach().double()
        if hasattr(array, "double"):  # NumPy cannot read PyTorch's narrow floats
            array = array.detach().double()
        values = np.asarray(array).astype(np.float64)
        return self.torch.as_tensor(values, device=self.place) if self.tensors else values

    def tensor(self, array: Any) -> Any:
        """PyTorch's view of an array."""
        if not isinstance(array, np.ndarray):
            return array
        bits = array.view(f"i{array.itemsize}")  # PyTorch does not know NumPy's bfloat16
        return self.torch.from_numpy(bits).view(getattr(self.torch, array.dtype.name))
