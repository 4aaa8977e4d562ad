"""The products of a quantized mixture of experts: grouped ones beside `torch._grouped_mm`, and fp8 with scales."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tegula import ops
from tegula.bench import peers
from tegula.bench.contest import Contest, Entrant, Row
from tegula.bench.machine import BenchMachine
from tegula.bench.suites.kernels import TOLERANCES

_FP8 = "float8_e4m3fn"


def grouped_contest(groups: int, rows: int, n: int, k: int, machine: BenchMachine) -> Contest:
    """The groups have from half the mean of rows to one and a half times it."""
    dtype = "bfloat16" if machine.gpu else "float32"
    shares = np.random.default_rng(0).uniform(0.5, 1.5, groups)
    bounds = [0, *np.rint(shares.cumsum() / shares.sum() * rows).astype(int).tolist()]
    ends = machine.write(machine.empty((groups,), "int32"), np.array(bounds[1:]))
    a = machine.normal((rows, k), dtype)
    b = machine.normal((groups, n, k), dtype)
    b = b.swapaxes(1, 2) if hasattr(b, "swapaxes") else b.transpose(0, 2, 1)  # as a Buffer spells it
    entrants: dict[str, Entrant] = {
        "Tegula": partial(ops.grouped_matmul, a, b, ends),
        "torch._grouped_mm": peers.torch_peer(machine, lambda torch, *arrays: torch._grouped_mm(*arrays), a, b, ends),
    }
    tokens = machine.exact(a)
    parts = [tokens[bounds[at] : bounds[at + 1]] @ matrix for at, matrix in enumerate(machine.exact(b))]
    exact = [machine.math.concatenate(parts)]
    returning = dict.fromkeys(entrants, "")
    return Contest(entrants, (), exact, TOLERANCES[dtype], operations=2 * rows * n * k, returning=returning)


def _scales(machine: BenchMachine, rows: int, columns: int) -> Any:
    """Stored by columns, as cuBLAS needs them."""
    values = np.random.default_rng(0).uniform(0.5, 1.5, (columns, rows))
    return machine.transpose(machine.write(machine.empty((columns, rows), "float32"), values))


def _times(machine: BenchMachine, operand: Any, scales: Any) -> Any:
    down, across = scales.shape
    blocks = machine.exact(operand).reshape(down, operand.shape[0] // down, across, -1)
    return (blocks * machine.exact(scales)[:, None, :, None]).reshape(operand.shape)


def _scaled_mm(torch: Any, *arrays: Any) -> Any:
    return torch._scaled_mm(*arrays, out_dtype=torch.bfloat16)


def scaled_contest(m: int, n: int, k: int, in_blocks: bool, machine: BenchMachine) -> Contest:
    a = machine.matrix(m, k, _FP8)
    b = machine.matrix(k, n, _FP8, transposed=True)
    scale_a = _scales(machine, m, k // 128 if in_blocks else 1)
    scale_b = _scales(machine, k // 128, n // 128) if in_blocks else machine.transpose(_scales(machine, n, 1))
    entrants: dict[str, Entrant] = {
        "Tegula": partial(ops.matmul, a, b, scale_a=scale_a, scale_b=scale_b, out_dtype="bfloat16"),
        "torch._scaled_mm": peers.torch_peer(machine, _scaled_mm, a, b, scale_a, scale_b),
    }
    exact = [_times(machine, a, scale_a) @ _times(machine, b, scale_b)]
    returning = dict.fromkeys(entrants, "")
    return Contest(entrants, (), exact, TOLERANCES["bfloat16"], operations=2 * m * n * k, returning=returning)


def rows(machine: BenchMachine) -> Iterator[Row]:
    on_gpu = [(128, 65536, 1536, 2048), (8, 16384, 14336, 4096), (128, 2048, 1536, 2048)]
    for groups, m, n, k in on_gpu if machine.gpu else [(8, 2048, 1024, 512), (64, 256, 512, 512)]:
        name = f"{groups} uneven groups, {m}x{n}x{k}"
        yield Row(name, partial(grouped_contest, groups, m, n, k), quick=groups == 8)
    if machine.gpu:
        yield Row("fp8 4096x4096x8192, scales by row and column", partial(scaled_contest, 4096, 4096, 8192, False))
        yield Row("fp8 16x8192x8192, scales by row and column", partial(scaled_contest, 16, 8192, 8192, False))
        yield Row("fp8 4096x4096x7168, scales by block", partial(scaled_contest, 4096, 4096, 7168, True), quick=True)
