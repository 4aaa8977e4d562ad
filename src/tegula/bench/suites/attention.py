"""`ops.attention` beside PyTorch's, which on a GPU is held to cuDNN's kernels: forward, backward and decoding."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from tegula import ops
from tegula.bench import peers
from tegula.bench.contest import Contest, Row
from tegula.bench.machine import BenchMachine
from tegula.bench.suites.kernels import TOLERANCES, exact_attention


class Attention(NamedTuple):
    batches: int
    heads: int
    queries: int
    dim: int
    causal: bool = False
    backward: bool = False
    cache: tuple[int, int] | None = None  # the heads and the length of k and v, for decoding

    def row(self, quick: bool = False) -> Row:
        name = f"{self.batches}x{self.heads}x{self.queries}x{self.dim}" + ", causal" * self.causal
        if self.cache:
            return Row(f"decoding {name}, {self.cache[0]} heads of {self.cache[1]} keys", self.contest, quick)
        return Row(f"{'backward' if self.backward else 'forward'} {name}", self.contest, quick)

    def contest(self, machine: BenchMachine) -> Contest:
        dtype = "bfloat16" if machine.gpu else "float32"
        shared, keys = self.cache or (self.heads, self.queries)
        q, dout = (machine.normal((self.batches, self.heads, self.queries, self.dim), dtype) for _ in range(2))
        k, v = (machine.normal((self.batches, shared, keys, self.dim), dtype) for _ in range(2))
        ours = partial(ops.attention, is_causal=self.causal)
        theirs = partial(self._pytorchs, machine.torch)
        if self.backward:
            entrants = [_backward(machine, function, q, k, v, dout) for function in (ours, theirs)]
        else:
            entrants = [partial(ours, q, k, v), peers.torch_peer(machine, self._pytorchs, q, k, v)]
        named = dict(zip(("Tegula", "cuDNN" if machine.gpu else "PyTorch"), entrants, strict=True))

        # All the scores would not fit in memory, so only the last head is checked.
        heads = [machine.exact(array)[-1, -1] for array in (q, k, v, dout)]
        out, _, dq, _, _ = exact_attention(machine.math, self.causal, *heads)
        operations = (10 if self.backward else 4) * self.batches * self.heads * self.queries * keys * self.dim
        work = {"traffic": 2 * k.nbytes} if self.cache else {"operations": operations // (2 if self.causal else 1)}
        wanted = [dq if self.backward else out]
        returning = dict.fromkeys(named, "")
        return Contest(named, (), wanted, TOLERANCES[dtype], lambda found: [found[-1, -1]], returning=returning, **work)

    def _pytorchs(self, torch: Any, q: Any, k: Any, v: Any) -> Any:
        kernels = torch.nn.attention
        with kernels.sdpa_kernel(kernels.SDPBackend.CUDNN_ATTENTION) if q.is_cuda else contextlib.nullcontext():
            options = {"is_causal": self.causal, "enable_gqa": bool(self.cache)}
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)


def _backward(machine: BenchMachine, function: Any, *arrays: Any) -> Any:
    """A run that computes all three gradients, and returns q's."""
    leaves = [machine.tensor(array).detach().requires_grad_() for array in arrays[:3]]
    gradients = partial(machine.torch.autograd.grad, function(*leaves), leaves, machine.tensor(arrays[3]))
    return lambda: gradients(retain_graph=True)[0]


_ON_GPU = [
    Attention(4, 16, 4096, 128),
    Attention(2, 16, 8192, 128, causal=True),
    Attention(16, 16, 1024, 128, causal=True),
    Attention(4, 32, 3072, 64),
    Attention(4, 32, 4096, 64, causal=True),
    Attention(2, 8, 4096, 256, causal=True),
]
_ON_CPU = [
    Attention(1, 8, 1024, 64),
    Attention(1, 8, 1024, 128, causal=True),
    Attention(4, 8, 256, 64),
    Attention(1, 4, 2048, 64, causal=True),
]


def rows(machine: BenchMachine) -> Iterator[Row]:
    cases = _ON_GPU if machine.gpu else _ON_CPU
    for backward in (False, True) if machine.torch else (False,):
        for case in cases:
            yield case._replace(backward=backward).row(quick=case is cases[0])
    for batches, keys in [(32, 4096), (1, 32768)] if machine.gpu else [(1, 8192)]:
        yield Attention(batches, 32, 1, 128, cache=(8, keys)).row(quick=batches == 1)
