"""The kernels of tegula.bench.kernels: on a GPU beside the same source under Triton, on a CPU beside PyTorch.

The references use only what NumPy and PyTorch spell alike, so that a GPU computes its own.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

from tegula.bench import peers
from tegula.bench.contest import Contest, Entrant, Row
from tegula.bench.kernels import (
    attention,
    cross_entropy,
    fused_products,
    layer_norm,
    linear_attention,
    matmul,
    mxfp4_matmul,
    softmax,
    vector_add,
)
from tegula.bench.machine import BenchMachine

TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 2e-2}


def _entrants(
    machine: BenchMachine,
    module: ModuleType,
    launcher: str,
    arrays: Sequence[Any],
    configs: list[dict],
    **keywords: Any,
) -> dict[str, Entrant]:
    if machine.gpu:
        theirs = peers.triton_peer(machine, module, launcher, arrays, configs, **keywords)
        return {"Tegula": peers.forms(module, launcher, arrays, configs, **keywords), "Triton": theirs}
    tiles = {tuple(item for item in config.items() if not item[0].startswith("num_")): config for config in configs}
    return {"Tegula": peers.forms(module, launcher, arrays, tiles.values(), **keywords)}  # a CPU has no warps or stages


def _bytes(*arrays: Any) -> int:
    return sum(array.nbytes for array in arrays)


def exact_softmax(xp: Any, x: Any) -> tuple[Any, Any]:
    """The probabilities along the last axis, and the logarithm of their denominator."""
    largest = xp.amax(x, axis=-1, keepdims=True)
    weights = xp.exp(x - largest)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / total, (largest + xp.log(total))[..., 0]


def _normalise(x: Any) -> tuple[Any, Any, Any]:
    mean = x.mean(axis=1, keepdims=True)
    rstd = (((x - mean) ** 2).mean(axis=1, keepdims=True) + 1e-5) ** -0.5
    return (x - mean) * rstd, mean, rstd


def add_contest(machine: BenchMachine, dtype: str, rows: int, columns: int) -> Contest:
    x, y, out = (machine.normal([rows * columns], dtype) for _ in range(3))
    entrants = _entrants(machine, vector_add, "vector_add", (x, y, out), vector_add.CONFIGS)
    if not machine.gpu:
        entrants["PyTorch"] = peers.torch_peer(machine, lambda torch, x, y, out: torch.add(x, y, out=out), x, y, out)
        entrants["NumPy"] = lambda: np.add(x, y, out=out)
    exact = machine.exact(x) + machine.exact(y)
    return Contest(entrants, [out], [exact], TOLERANCES[dtype], traffic=_bytes(x, y, out))


def softmax_contest(machine: BenchMachine, dtype: str, rows: int, columns: int) -> Contest:
    x, out = machine.normal((rows, columns), dtype), machine.empty((rows, columns), dtype)
    entrants = _entrants(machine, softmax, "softmax", (x, out), softmax.CONFIGS)
    if not machine.gpu:
        entrants["PyTorch"] = peers.torch_peer(machine, lambda torch, x, out: torch.softmax(x, 1, out=out), x, out)
    exact, _ = exact_softmax(machine.math, machine.exact(x))
    return Contest(entrants, [out], [exact], TOLERANCES[dtype], traffic=_bytes(x, out))


def layer_norm_contest(machine: BenchMachine, dtype: str, rows: int, columns: int) -> Contest:
    x, y = machine.normal((rows, columns), dtype), machine.empty((rows, columns), dtype)
    weight, bias = machine.normal([columns], dtype), machine.normal([columns], dtype)
    arrays = x, weight, bias, y, machine.empty([rows], "float32"), machine.empty([rows], "float32")
    entrants = _entrants(machine, layer_norm, "layer_norm", arrays, layer_norm.CONFIGS)
    exact = _normalise(machine.exact(x))[0] * machine.exact(weight) + machine.exact(bias)
    contest = Contest(entrants, [y], [exact], TOLERANCES[dtype], traffic=_bytes(x, y))
    if machine.gpu:
        return contest

    def allocating(torch: Any, x: Any, weight: Any, bias: Any) -> Any:
        return torch.nn.functional.layer_norm(x, [columns], weight, bias)

    # PyTorch's form with `out` allocates too, and then copies.
    entrants["PyTorch"] = peers.torch_peer(machine, allocating, x, weight, bias)
    return replace(contest, returning={"PyTorch": "its time includes allocating the result"})


def layer_norm_backward_contest(machine: BenchMachine, dtype: str, rows: int, columns: int) -> Contest:
    x, dy, dx = (machine.normal((rows, columns), dtype) for _ in range(3))
    weight, dweight, dbias = (machine.normal([columns], dtype) for _ in range(3))
    normalised, mean, rstd = _normalise(machine.exact(x))
    saved = [machine.write(machine.empty([rows], "float32"), each[:, 0]) for each in (mean, rstd)]
    parts = [machine.empty((2 * machine.processors, columns), "float32") for _ in range(2)]
    arrays = dy, x, weight, *saved, dx, dweight, dbias, *parts
    entrants = _entrants(machine, layer_norm, "layer_norm_backward", arrays, layer_norm.CONFIGS)
    slopes = machine.exact(dy)
    scaled = slopes * machine.exact(weight)
    along = normalised * (scaled * normalised).mean(axis=1, keepdims=True)
    exact = (scaled - scaled.mean(axis=1, keepdims=True) - along) * rstd, (slopes * normalised).sum(0), slopes.sum(0)
    return Contest(entrants, [dx, dweight, dbias], exact, TOLERANCES[dtype], traffic=_bytes(x, dy, dx))


def cross_entropy_contest(machine: BenchMachine, dtype: str, rows: int, classes: int) -> Contest:
    logits, gradient = machine.normal((rows, classes), dtype), machine.empty((rows, classes), dtype)
    each, chosen = np.arange(rows), np.random.default_rng(0).integers(classes, size=rows)
    labels, loss = machine.write(machine.empty([rows], "int64"), chosen), machine.empty([rows], "float32")
    arrays = logits, labels, loss, gradient
    entrants = _entrants(machine, cross_entropy, "cross_entropy", arrays, cross_entropy.CONFIGS)
    slopes, _ = exact_softmax(machine.math, machine.exact(logits))
    losses = -machine.math.log(slopes[each, chosen])
    slopes[each, chosen] -= 1
    return Contest(entrants, [loss, gradient], [losses, slopes], TOLERANCES[dtype], traffic=_bytes(logits, gradient))


def matmul_contest(machine: BenchMachine, dtype: str, m: int, n: int, k: int) -> Contest:
    a, b, c = machine.matrix(m, k, dtype), machine.matrix(k, n, dtype), machine.empty((m, n), dtype)
    entrants = _entrants(
        machine, matmul, "matmul", (a, b, c), matmul.TF32_CONFIGS if dtype == "float32" else matmul.CONFIGS
    )
    exact = machine.exact(a) @ machine.exact(b)
    return Contest(entrants, [c], [exact], max(TOLERANCES[dtype], 2e-3), operations=2 * m * n * k)


def mxfp4_contest(machine: BenchMachine, dtype: str, m: int, n: int, k: int) -> Contest:
    random = np.random.default_rng(0)
    codes = random.integers(16, size=(n, k), dtype=np.uint8)
    exponents = random.integers(120, 128, (n, k // 32), dtype=np.uint8)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    weight, scale = (machine.write(machine.empty(each.shape, "uint8"), each) for each in (packed, exponents))
    x = machine.matrix(m, k, dtype)
    out = machine.empty((m, n), dtype)
    configs = mxfp4_matmul.DECODING_CONFIGS if m <= 16 else mxfp4_matmul.CONFIGS
    configs = [config for config in configs if k % config["BLOCK_K"] == 0]
    entrants = _entrants(machine, mxfp4_matmul, "mxfp4_matmul", (x, weight, scale, out), configs)
    numbers = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    numbers *= exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, axis=1)
    exact = machine.exact(x) @ machine.exact(machine.write(machine.empty((n, k), "float32"), numbers)).T
    return Contest(entrants, [out], [exact], TOLERANCES[dtype], operations=2 * m * n * k)


def each_head(machine: BenchMachine, function: Callable[..., Sequence[Any]], *arrays: Any) -> list[Any]:
    """Applies a reference to one head at a time, because the scores of all of them would not fit in memory."""
    batch, heads, length, dim = arrays[0].shape
    inputs = [machine.exact(array).reshape(batch * heads, length, dim) for array in arrays]
    results = zip(*(function(*head) for head in zip(*inputs, strict=True)), strict=True)
    return [machine.math.stack(parts).reshape(batch, heads, *parts[0].shape) for parts in results]


def exact_attention(xp: Any, causal: bool, q: Any, k: Any, v: Any, dout: Any) -> Sequence[Any]:
    """The output, the base-2 logarithms of the denominators, and the gradients of q, k and v."""
    scale = q.shape[1] ** -0.5
    scores = q @ k.T * scale
    p, lse = exact_softmax(xp, scores + xp.triu(xp.full_like(scores, -math.inf), 1) if causal else scores)
    dp = dout @ v.T
    dscores = p * (dp - (p * dp).sum(axis=1, keepdims=True)) * scale
    return p @ v, lse / math.log(2), dscores @ k, dscores.T @ q, p.T @ dout


def attention_contest(
    machine: BenchMachine, dtype: str, *shape: int, causal: bool = False, backward: bool = False
) -> Contest:
    q, k, v, dout, out, dq, dk, dv = (machine.normal(shape, dtype) for _ in range(8))
    lse, delta = machine.empty(shape[:3], "float32"), machine.empty(shape[:3], "float32")
    exact = each_head(machine, functools.partial(exact_attention, machine.math, causal), q, k, v, dout)
    operations = 4 * math.prod(shape) * shape[2] // (2 if causal else 1)
    if not backward:
        entrants = _entrants(machine, attention, "attention", (q, k, v, out, lse), attention.CONFIGS, causal=causal)
        return Contest(entrants, [out, lse], exact[:2], TOLERANCES[dtype], operations=operations)
    arrays = q, k, v, machine.write(out, exact[0]), machine.write(lse, exact[1]), dout, dq, dk, dv, delta
    entrants = _entrants(machine, attention, "attention_backward", arrays, attention.BACKWARD_CONFIGS, causal=causal)
    return Contest(entrants, [dq, dk, dv], exact[2:], TOLERANCES[dtype], operations=operations * 5 // 2)


def linear_attention_contest(machine: BenchMachine, dtype: str, *shape: int) -> Contest:
    q, k, v, out = (machine.normal(shape, dtype) for _ in range(4))
    state = machine.empty((*shape[:2], shape[3], shape[3]), "float32")
    entrants = _entrants(machine, linear_attention, "linear_attention", (q, k, v, out, state), linear_attention.CONFIGS)
    exact = each_head(machine, lambda q, k, v: (machine.math.tril(q @ k.T) @ v * shape[3] ** -0.5, k.T @ v), q, k, v)
    return Contest(entrants, [out, state], exact, TOLERANCES[dtype], traffic=_bytes(q, k, v, out))


def row_max_contest(machine: BenchMachine, dtype: str, m: int, n: int, k: int) -> Contest:
    x, weight, bias = machine.matrix(m, k, dtype), machine.matrix(n, k, dtype), machine.normal([n], dtype)
    narrowest = min(config["BLOCK_N"] for config in fused_products.CONFIGS)
    out, maxima = machine.empty((m, n), dtype), machine.empty((math.ceil(n / narrowest), m), "float32")
    arrays, xp = (x, weight, bias, out, maxima), machine.math
    entrants = _entrants(machine, fused_products, "linear_with_row_max", arrays, fused_products.CONFIGS)
    exact = machine.exact(x) @ machine.exact(weight).T + machine.exact(bias)

    def digest(out: Any, maxima: Any) -> Sequence[Any]:  # wider tiles leave the last rows of `maxima` unwritten
        return out, xp.amax(xp.nan_to_num(maxima, nan=-1e30), axis=0)

    return Contest(entrants, [out, maxima], [exact, xp.amax(exact, axis=1)], TOLERANCES[dtype], digest, 2 * m * n * k)


def gated_contest(machine: BenchMachine, dtype: str, m: int, n: int, k: int) -> Contest:
    x, out = machine.matrix(m, k, dtype), machine.empty((m, n), dtype)
    gate, up = (machine.matrix(n, k, dtype, scale=k**-0.5) for _ in range(2))
    entrants = _entrants(machine, fused_products, "gated_linear", (x, gate, up, out), fused_products.GATED_CONFIGS)
    gates, values = (machine.exact(x) @ machine.exact(weight).T for weight in (gate, up))
    exact = gates / (1 + machine.math.exp(-gates)) * values
    return Contest(entrants, [out], [exact], TOLERANCES[dtype], operations=4 * m * n * k)


_causal = functools.partial(attention_contest, causal=True)
_backward = functools.partial(attention_contest, backward=True)

# The name, the contest, the type and the sizes.
_Case = tuple[str, Callable[..., Contest], str, tuple[int, ...]]
GPU_CASES: list[_Case] = [
    ("vector add", add_contest, "float32", (8192, 8192)),
    ("softmax", softmax_contest, "bfloat16", (16384, 4096)),
    ("layer norm", layer_norm_contest, "bfloat16", (16384, 4096)),
    ("layer norm backward", layer_norm_backward_contest, "bfloat16", (16384, 4096)),
    ("cross entropy", cross_entropy_contest, "bfloat16", (4096, 32000)),
    ("pointer matmul", matmul_contest, "float16", (4096, 4096, 4096)),
    ("tf32 matmul", matmul_contest, "float32", (1152, 3072, 4096)),
    ("attention", attention_contest, "float16", (4, 16, 4096, 128)),
    ("causal attention", _causal, "float16", (4, 16, 4096, 128)),
    ("attention backward", _backward, "float16", (4, 16, 4096, 128)),
    ("linear attention", linear_attention_contest, "bfloat16", (8, 32, 4096, 64)),
    ("bias and row max", row_max_contest, "bfloat16", (4096, 4096, 4096)),
    ("gated linear", gated_contest, "bfloat16", (4096, 4096, 4096)),
    ("MXFP4 matmul", mxfp4_contest, "bfloat16", (4096, 8192, 8192)),
    ("MXFP4 decoding", mxfp4_contest, "bfloat16", (16, 8192, 8192)),
]
CPU_CASES: list[_Case] = [
    (name, contest, "float32", (4096, columns))
    for columns in (1000, 4096)
    for name, contest in (("softmax", softmax_contest), ("layer norm", layer_norm_contest), ("vector add", add_contest))
]


def case_row(case: _Case, quick: bool = False) -> Row:
    name, contest, dtype, sizes = case
    return Row(f"{name} {'x'.join(map(str, sizes))}", lambda machine: contest(machine, dtype, *sizes), quick)


def rows(machine: BenchMachine) -> Iterator[Row]:
    for index, case in enumerate(GPU_CASES if machine.gpu else CPU_CASES):
        yield case_row(case, quick=index < 3)
