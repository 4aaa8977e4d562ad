"""Plain kernels beside the best that a GPU is known to do: cuDNN's attention, and a copy of the same bytes."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from tegula.bench import peers
from tegula.bench.contest import Contest, Row
from tegula.bench.kernels import attention, softmax
from tegula.bench.machine import BenchMachine
from tegula.bench.suites.kernels import TOLERANCES, case_row, each_head, exact_softmax

_ATTENTION_CONFIGS = [
    {"BLOCK": block, "STEP": step, "num_warps": block // 16, "num_stages": stages, "persistent": True}
    for block, step, stages in ((128, 128, 2), (128, 128, 3), (192, 128, 3), (192, 96, 3))
]
# Batch, heads, length and dim, and whether it is causal.
_ATTENTION_SHAPES = [
    ((4, 16, 4096, 128), False),
    ((2, 16, 8192, 128), True),
    ((16, 16, 1024, 128), True),
    ((4, 32, 3072, 64), False),
    ((4, 32, 3072, 64), True),
]


def _cudnn_attention(causal: bool, torch: Any, q: Any, k: Any, v: Any) -> Any:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _divides(config: dict[str, Any], length: int, causal: bool) -> bool:
    """The kernel has no mask for a sequence's end, and takes a causal mask's diagonal in whole steps."""
    steps_over = config["BLOCK"] if causal else length
    return length % config["BLOCK"] == 0 and steps_over % config["STEP"] == 0


def attention_contest(machine: BenchMachine, dtype: str, *shape: int, causal: bool) -> Contest:
    q, k, v, out = (machine.normal(shape, dtype) for _ in range(4))
    lse = machine.empty(shape[:3], "float32")
    xp = machine.math

    def attend(q: Any, k: Any, v: Any) -> list[Any]:
        scores = q @ k.T * q.shape[1] ** -0.5
        if causal:
            scores = scores + xp.triu(xp.full_like(scores, -math.inf), 1)
        return [exact_softmax(xp, scores)[0] @ v]

    configs = [config for config in _ATTENTION_CONFIGS if _divides(config, shape[2], causal)]
    entrants = {
        "Tegula": peers.forms(attention, "attention", (q, k, v, out, lse), configs, causal=causal),
        "cuDNN": peers.torch_peer(machine, functools.partial(_cudnn_attention, causal), q, k, v),
    }
    operations = 4 * math.prod(shape) * shape[2] // (2 if causal else 1)
    exact = each_head(machine, attend, q, k, v)
    return Contest(entrants, [out], exact, TOLERANCES[dtype], operations=operations, returning={"cuDNN": ""})


def long_softmax_contest(machine: BenchMachine, dtype: str, rows: int, columns: int) -> Contest:
    x = machine.normal((rows, columns), dtype)
    out = machine.empty((rows, columns), dtype)
    entrants = {
        "Tegula": peers.forms(softmax, "softmax", (x, out), [{}]),
        "A copy": peers.torch_peer(machine, lambda torch, x, out: out.copy_(x), x, out),
    }
    exact, _ = exact_softmax(machine.math, machine.exact(x))
    return Contest(entrants, [out], [exact], TOLERANCES[dtype], traffic=2 * x.nbytes, yardsticks=["A copy"])


def rows(machine: BenchMachine) -> Iterator[Row]:
    if not machine.gpu:
        return
    for shape, causal in _ATTENTION_SHAPES:
        contest = functools.partial(attention_contest, causal=causal)
        yield case_row(("causal attention" if causal else "attention", contest, "bfloat16", shape))
    for dtype in ("float32", "bfloat16"):
        yield case_row((f"{dtype} softmax", long_softmax_contest, dtype, (1024, 131072)), quick=dtype == "bfloat16")
