"""The block-sparse ops beside the dense ones. Rates count the stored blocks only, so they stay level from one density
to the next where time is in proportion to the blocks.
"""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from tegula.bench import peers
from tegula.bench.contest import Contest, Entrant, Row
from tegula.bench.machine import BenchMachine
from tegula.ops import blocksparse


def _random_layout(side: int, block: int, percent: int) -> np.ndarray:
    count = (side // block) ** 2
    return (np.random.default_rng(0).permutation(count) < count * percent / 100).reshape(side // block, -1)


def _blocks(matrices: Any, layout: np.ndarray) -> Any:
    """A view of square matrices as [batch, block rows, block columns, block, block]."""
    count = len(layout)
    block = matrices.shape[-1] // count
    return matrices.reshape(-1, count, block, count, block).swapaxes(2, 3)


def _packed(matrices: Any, layout: np.ndarray) -> Any:
    return _blocks(matrices, layout)[:, *layout.nonzero()]


def _on_device(machine: BenchMachine, values: Any, dtype: str) -> Any:
    return machine.write(machine.empty(values.shape, dtype), values)


def product(mode: str, side: int, block: int, percent: int, machine: BenchMachine) -> Contest:
    dtype, tolerance = ("bfloat16", 1e-2) if machine.gpu else ("float32", 1e-5)
    layout = _random_layout(side, block, percent)
    exact = [machine.exact(machine.normal((1, 1, side, side), dtype)) for _ in range(2)]
    if mode != "sdd":
        _blocks(exact[mode.index("s") - 1], layout)[:, *(~layout).nonzero()] = 0
    a, b = (
        _on_device(machine, _packed(values, layout) if letter == "s" else values, dtype)
        for values, letter in zip(exact, mode[1:], strict=True)
    )
    whole = [_on_device(machine, values[0, 0], dtype) for values in exact]
    dense = "dense cuBLAS" if machine.gpu else "dense torch.mm"
    entrants: dict[str, Entrant] = {
        "Tegula": functools.partial(blocksparse.matmul(layout, block, mode), a, b),
        dense: peers.torch_peer(machine, lambda torch, a, b: torch.mm(a, b), *whole),
    }
    if mode == "dsd" and machine.torch:
        with warnings.catch_warnings(action="ignore"):  # that its sparse tensors are in beta
            compressed = machine.tensor(whole[0]).to_sparse_bsr(block)
        entrants["PyTorch's BSR"] = peers.torch_peer(machine, lambda torch, b: compressed @ b, whole[1])

    def digest(result: Any) -> list[Any]:
        return [_packed(result, layout) if mode == "sdd" and result.ndim == 2 else result]

    wanted = digest(exact[0][0, 0] @ exact[1][0, 0])
    operations = 2 * int(layout.sum()) * block**2 * side
    return Contest(entrants, (), wanted, tolerance, digest, operations, returning=dict.fromkeys(entrants, ""))


def softmax(side: int, block: int, percent: int, machine: BenchMachine) -> Contest:
    dtype, tolerance = ("bfloat16", 1e-2) if machine.gpu else ("float32", 1e-5)
    batch = 8 if machine.gpu else 1
    layout = _random_layout(side, block, percent) | np.eye(side // block, dtype=bool)
    scores = machine.exact(machine.normal((batch, side, side), dtype))
    _blocks(scores, layout)[:, *(~layout).nonzero()] = -np.inf
    a = _on_device(machine, _packed(scores, layout), dtype)
    weights = machine.math.exp(scores)
    entrants: dict[str, Entrant] = {
        "Tegula": functools.partial(blocksparse.softmax(layout, block), a),
        "dense torch.softmax": peers.torch_peer(
            machine, lambda torch, x: torch.softmax(x, -1), _on_device(machine, scores, dtype)
        ),
    }

    def digest(result: Any) -> list[Any]:
        return [_packed(result, layout) if result.ndim == 3 else result]

    wanted = digest(weights / weights.sum(-1)[..., None])
    returning = dict.fromkeys(entrants, "")
    return Contest(entrants, (), wanted, tolerance, digest, traffic=2 * a.nbytes, returning=returning)


def rows(machine: BenchMachine) -> Iterator[Row]:
    kind, side = ("bf16", 4096) if machine.gpu else ("float32", 2048)
    for mode in ("dsd", "sdd", "dds"):
        densities = [(64, percent) for percent in ((10,) if mode == "dds" else (10, 20, 40, 80))]
        for block, percent in (*densities, (16, 10), (32, 10), (128, 10)):
            name = f"{mode} {kind} {side}³, {percent}% of the {block}-blocks"
            quick = mode != "dds" and (block, percent) == (64, 10)
            yield Row(name, functools.partial(product, mode, side, block, percent), quick)
    for percent in (10, 40):
        name = f"softmax {kind} {side}², {percent}% of the 64-blocks and the diagonal"
        yield Row(name, functools.partial(softmax, side, 64, percent))
