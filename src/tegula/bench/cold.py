"""Times a compilation in a process of its own, where no cache in memory can help. The clock starts after the imports.

    python -m tegula.bench.cold COMPILER PLACE KERNEL...

compiles the kernels in order, and prints the seconds that the last one took. PLACE is the index of a device to launch
them on, or "sm_90" to compile them for a GPU that need not be there.
"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import numpy as np

from tegula.bench.machine import BenchMachine
from tegula.bench.peers import triton_twin
from tegula.driver import devices
from tegula.errors import TegulaError

_SIDE = 256  # of every array
_TILES = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "GROUP_M": 8}


class _Kernel(NamedTuple):
    module: str  # in tegula.bench.kernels
    name: str
    dtype: str
    arrays: int
    numbers: tuple[int, ...]  # the arguments after the arrays
    constants: dict[str, int]


_KERNELS = {
    "add": _Kernel("vector_add", "add_kernel", "float32", 3, (1024,), {"BLOCK": 1024}),
    "softmax": _Kernel("softmax", "softmax_kernel", "float32", 2, (1024,) * 3, {"BLOCK": 1024}),
    "wide softmax": _Kernel("softmax", "softmax_kernel", "float32", 2, (16384,) * 3, {"BLOCK": 16384}),
    "matmul": _Kernel("matmul", "matmul_kernel", "float16", 3, (_SIDE,) * 3 + (_SIDE, 1) * 3, _TILES),
}


def seconds(compiler: str, place: str, *kernels: str, cache: str | None = None) -> float:
    """Runs this module in a new process. The compilers' caches are in the folder `cache`, or else empty."""
    with tempfile.TemporaryDirectory(prefix="tegula-") as empty:
        caches = {name: os.path.join(cache or empty, name) for name in ("TEGULA_CACHE_DIR", "TRITON_CACHE_DIR")}
        command = [sys.executable, "-m", __spec__.name, compiler, place, *kernels]
        child = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if child.returncode:
        raise TegulaError((child.stderr.strip() or f"exit status {child.returncode}").splitlines()[-1])
    return float(child.stdout.split()[-1])


def _compile_under_triton(kernel: Any, arguments: list[Any], constants: dict[str, int]) -> None:
    """With the facts that Triton's own launcher would have drawn from the arguments."""
    import triton
    from triton.backends.compiler import GPUTarget

    named = dict(zip(kernel.arg_names, arguments, strict=False))
    constants = constants | {name: 1 for name, value in named.items() if isinstance(value, int) and value == 1}
    types = {name: "i32" if isinstance(value, int) else f"*fp{8 * value.itemsize}" for name, value in named.items()}
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(named) if name not in constants}
    triton.compile(triton.compiler.ASTSource(kernel, signature, constants, aligned), target=GPUTarget("cuda", 90, 32))


def _time(compiler: str, place: str, name: str) -> float:
    module_name, kernel_name, dtype, count, numbers, constants = _KERNELS[name]
    module = importlib.import_module(f"tegula.bench.kernels.{module_name}")
    kernel = getattr(triton_twin(module) if compiler == "triton" else module, kernel_name)
    if place == "sm_90":
        arguments = [*(np.zeros((_SIDE, _SIDE), dtype) for _ in range(count)), *numbers]
        start = time.perf_counter()
        if compiler == "triton":
            _compile_under_triton(kernel, arguments, constants)
        else:
            kernel.for_target("sm_90a").compile(*arguments, **constants)
        return time.perf_counter() - start
    machine = BenchMachine(devices()[int(place)])
    if machine.tensors:
        machine.torch.cuda.set_device(machine.index)
    arguments = [*(machine.normal((_SIDE, _SIDE), dtype) for _ in range(count)), *numbers]
    machine.device.synchronize(0)
    start = time.perf_counter()
    kernel[(1,)](*arguments, **constants)
    machine.device.synchronize(0)
    return time.perf_counter() - start


if __name__ == "__main__":
    print([_time(sys.argv[1], sys.argv[2], name) for name in sys.argv[3:]][-1])
