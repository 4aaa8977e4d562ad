"""The workloads' tensors, on the GPU, and the two ways to call a package on them."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]


def imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def randn(*shape: int, dtype: Any = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype).mul_(scale)


def rand(*shape: int) -> Tensor:
    """float32, from 0 to 1."""
    return torch.rand(shape, device="cuda")


def fp8(*shape: int) -> Tensor:
    return randn(*shape).to(torch.float8_e4m3fn)


def zeros(*shape: int, dtype: Any = torch.bfloat16) -> Tensor:
    return torch.zeros(shape, device="cuda", dtype=dtype)


def integers(low: int, high: int, *shape: int, dtype: Any = torch.int64) -> Tensor:
    return torch.randint(low, high, shape, device="cuda", dtype=dtype)


def bounds(count: int, length: int) -> Tensor:
    """Where each of `count` sequences of one length starts, and where the last ends."""
    return torch.arange(count + 1, device="cuda", dtype=torch.int32) * length


def filled(count: int, value: int) -> Tensor:
    return torch.full((count,), value, device="cuda", dtype=torch.int32)


def shuffled(count: int) -> Tensor:
    return torch.randperm(count, device="cuda").int()


def awq_weights(k: int = 4096, n: int = 14336) -> tuple[Tensor, Tensor, Tensor]:
    """Eight weights to a word, with a scale and an offset for each 128 rows."""
    packed, offsets = (integers(-(2**31), 2**31, rows, n // 8, dtype=torch.int32) for rows in (k, k // 128))
    return packed, rand(k // 128, n).half() / 64, offsets


def trained(forward: Callable[..., Any], *inputs: Tensor) -> Call:
    """Runs forward and backward, and returns the outputs and the gradients of all `inputs`."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    seeds: list[Tensor] = []

    def call() -> Any:
        returned = forward(*leaves)
        outputs = [each for each in returned if each is not None] if isinstance(returned, tuple) else [returned]
        if not seeds:
            seeds.extend(torch.randn_like(each) if each.dim() else torch.ones_like(each) for each in outputs)
        return outputs, torch.autograd.grad(outputs, leaves, seeds)

    return call


def into(out: Tensor, function: Callable[..., Any], *arguments: Any) -> Call:
    """For a function that writes its results to `out`."""

    def call() -> Tensor:
        function(*arguments)
        return out

    return call
