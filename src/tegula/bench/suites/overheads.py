"""What a kernel costs besides running: the host's time for a warm call, and the time to compile."""

import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from tegula import ops
from tegula.bench import cold, peers
from tegula.bench.contest import Absent, Contest, Entrant, Row
from tegula.bench.kernels import descriptor_matmul, vector_add, wrapped_add
from tegula.bench.machine import BenchMachine, versions
from tegula.driver import devices

_SIDE = 64  # of a product's operands on a GPU


def _operands(machine: BenchMachine, shape: tuple[int, ...], dtype: str, numpy: bool = False) -> list[Any]:
    """Two inputs and an output: PyTorch's tensors where there are any, unless `numpy`."""
    arrays = [machine.normal(shape, dtype) for _ in range(3)]
    return arrays if numpy or machine.torch is None else list(map(machine.tensor, arrays))


def _peer(machine: BenchMachine, name: str, a: Any, b: Any, out: Any) -> Entrant:
    """One of PyTorch's functions, with no more Python around it than Tegula's call has."""
    if machine.torch is None:
        return Absent("PyTorch is not installed")
    function = getattr(machine.torch, name)
    return lambda: function(a, b, out=out)


def _triton(machine: BenchMachine) -> Absent | None:
    """Why Triton cannot take part, if it cannot."""
    if machine.triton is None:
        return peers.NO_TRITON
    return Absent("it needs PyTorch with CUDA") if machine.gpu and not machine.tensors else None


def add_launch(machine: BenchMachine, precompiled: bool = False, numpy: bool = False) -> Contest:
    x, y, out = _operands(machine, (16,), "float32", numpy)

    def jit(module: Any) -> Entrant:
        kernel = module.add_kernel
        return lambda: kernel[(1,)](x, y, out, 16, BLOCK=1024 if machine.gpu else 16)

    entrants = {"Tegula": jit(vector_add)}
    if precompiled:
        compiled = vector_add.add_kernel.compile(x, y, out, 16, BLOCK=1024 if machine.gpu else 16)
        entrants["Tegula"] = lambda: compiled[(1,)](x, y, out, 16)
    if machine.gpu:
        entrants["Triton"] = _triton(machine) or jit(peers.triton_twin(vector_add))
    if numpy:
        entrants["NumPy"] = lambda: np.add(x, y, out=out)
    else:
        entrants["PyTorch"] = _peer(machine, "add", x, y, out)
    return Contest(entrants, [out], [machine.exact(x) + machine.exact(y)], 1e-6, clock="host")


def wrapped_launch(machine: BenchMachine) -> Contest:
    x, y, out = _operands(machine, (16,), "float32")
    bias, _, _ = _operands(machine, (16,), "float32")

    def jit(module: Any) -> Entrant:
        kernel = module.wrapped_kernel
        grid = module.grid
        return lambda: kernel[grid](x=x, y=y, bias=bias, out=out, scale=0.5, n=16, x_stride=1, y_stride=1, out_stride=1)

    entrants = {"Tegula": jit(wrapped_add)}
    if machine.gpu:
        entrants["Triton"] = _triton(machine) or jit(peers.triton_twin(wrapped_add))
    entrants["torch.add"] = _peer(machine, "add", x, y, out)
    expected = machine.exact(x) + 0.5 * machine.exact(y) + machine.exact(bias)
    return Contest(entrants, [out], [expected], 1e-6, clock="host", yardsticks=["torch.add"])


def descriptor_launch(machine: BenchMachine) -> Contest:
    arrays = _operands(machine, (_SIDE, _SIDE), "float16")
    constants = {"BLOCK_M": _SIDE, "BLOCK_N": _SIDE, "BLOCK_K": _SIDE, "TURN_A": False, "TURN_B": False}

    def jit(module: Any) -> Entrant:
        kernel = module.matmul_kernel
        a, b, c = (module.TensorDescriptor.from_tensor(each, [_SIDE, _SIDE]) for each in arrays)
        return lambda: kernel[(1,)](a, b, c, _SIDE, _SIDE, _SIDE, **constants)

    entrants = {"Tegula": jit(descriptor_matmul)}
    if machine.gpu:
        entrants["Triton"] = _triton(machine) or jit(peers.triton_twin(descriptor_matmul))
    return Contest(entrants, arrays[2:], [machine.exact(arrays[0]) @ machine.exact(arrays[1])], 2e-3, clock="host")


def op_launch(machine: BenchMachine) -> Contest:
    side = _SIDE if machine.gpu else 16
    a, b, c = _operands(machine, (side, side), "float16" if machine.gpu else "float32")
    entrants = {"Tegula": lambda: ops.matmul(a, b, out=c), "PyTorch": _peer(machine, "mm", a, b, c)}
    return Contest(entrants, [c], [machine.exact(a) @ machine.exact(b)], 2e-3, clock="host")


def tracked_op_launch(machine: BenchMachine) -> Contest:
    """Both operands need gradients, so each call allocates its result and joins autograd's graph."""
    side = _SIDE if machine.gpu else 8
    a, b, _ = _operands(machine, (side, side), "float16" if machine.gpu else "float32")
    exact = machine.exact(a) @ machine.exact(b)
    a, b = a.requires_grad_(), b.requires_grad_()
    mm = machine.torch.mm
    entrants: dict[str, Entrant] = {"Tegula": lambda: ops.matmul(a, b), "PyTorch": lambda: mm(a, b)}
    return Contest(entrants, (), [exact], 2e-3, clock="host", returning=dict.fromkeys(entrants, ""))


def launch_rows(machine: BenchMachine) -> Iterator[Row]:
    yield Row("vector add, kernel[grid]", add_launch, quick=True)
    yield Row("vector add, compiled[grid]", functools.partial(add_launch, precompiled=True), quick=True)
    if machine.gpu:
        yield Row("matmul with three descriptors", descriptor_launch)
    else:
        yield Row("vector add, NumPy arrays", functools.partial(add_launch, numpy=True))
    yield Row("ops.matmul", op_launch)
    if machine.torch is not None and (machine.tensors or not machine.gpu):
        yield Row("ops.matmul with gradients", tracked_op_launch)
    yield Row("12 arguments under heuristics and autotune", wrapped_launch)


def _place(machine: BenchMachine) -> str:
    return str(devices().index(machine.device))


def compilation(
    kernels: tuple[str, ...], machine: BenchMachine, warm: bool = False, place: str | None = None
) -> Contest:
    """The time of the last kernel. Triton has no CPU back end, so beside a CPU it compiles for a GPU."""
    place = place or _place(machine)
    folder = tempfile.TemporaryDirectory(prefix="tegula-") if warm else None  # filled by the turn that is not timed

    def entrant(compiler: str, place: str) -> Entrant:
        return lambda: cold.seconds(compiler, place, *kernels, cache=folder.name if folder else None)

    theirs = entrant("triton", place if machine.gpu else "sm_90")
    name = "Triton" if machine.gpu or place == "sm_90" else "Triton, for sm_90"
    return Contest({"Tegula": entrant("tegula", place), name: _triton(machine) or theirs}, clock="own")


def growth(machine: BenchMachine) -> Contest:
    kernels = {"block of 16384": "wide softmax", "block of 1024": "softmax"}
    timed = functools.partial(cold.seconds, "tegula", _place(machine), "add")
    return Contest({name: functools.partial(timed, kernel) for name, kernel in kernels.items()}, clock="own")


def compile_rows(machine: BenchMachine) -> Iterator[Row]:
    yield Row("first vector add, cold cache", functools.partial(compilation, ("add",)), quick=True)
    yield Row("first vector add, warm cache", functools.partial(compilation, ("add",), warm=True))
    yield Row("then a softmax", functools.partial(compilation, ("add", "softmax")))
    yield Row("then a pointer matmul", functools.partial(compilation, ("add", "matmul")))
    yield Row("a softmax 16 times as wide", growth)
    if not machine.gpu and "nvidia-cuda-nvrtc" in versions():
        yield Row("first vector add for sm_90", functools.partial(compilation, ("add",), place="sm_90"))
        yield Row("then a pointer matmul for sm_90", functools.partial(compilation, ("add", "matmul"), place="sm_90"))
