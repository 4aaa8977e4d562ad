"""What a library cannot do: several steps as one kernel, beside the same steps as calls of NumPy and PyTorch."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tegula.bench import peers
from tegula.bench.contest import Contest, Entrant, Row
from tegula.bench.kernels.gated_norm import EPSILON, gated_norm
from tegula.bench.machine import BenchMachine


def _in_steps(xp: Any, x: Any, residual: Any, gate: Any, weight: Any, out: Any, spare: Any) -> Any:
    """As fast as calls can be: no step allocates a matrix."""
    xp.add(x, residual, out=out)
    xp.multiply(out, out, out=spare)
    out *= (spare.mean(axis=1, keepdims=True) + EPSILON) ** -0.5
    out *= weight
    out *= gate
    xp.negative(gate, out=spare)
    xp.exp(spare, out=spare)
    spare += 1
    out /= spare
    return out


def gated_norm_contest(machine: BenchMachine, rows: int, columns: int) -> Contest:
    x, residual, gate, out, spare = (machine.normal((rows, columns), "float32") for _ in range(5))
    weight = machine.normal([columns], "float32")
    arrays = x, residual, gate, weight, out, spare
    entrants: dict[str, Entrant] = {"Tegula": functools.partial(gated_norm, x, residual, gate, weight, out)}
    entrants["PyTorch"] = peers.torch_peer(machine, _in_steps, *arrays)
    if not machine.gpu:
        entrants["NumPy"] = functools.partial(_in_steps, np, *arrays)
    exact = _in_steps(machine.math, *map(machine.exact, arrays))
    return Contest(entrants, [out], [exact], 1e-5, traffic=4 * x.nbytes)


def rows(machine: BenchMachine) -> Iterator[Row]:
    count = 8192 if machine.gpu else 2048
    contest = functools.partial(gated_norm_contest, rows=count, columns=2048)
    yield Row(f"add, RMS norm and SiLU gate {count}x2048", contest, quick=True)
