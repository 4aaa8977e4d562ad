"""Trains one model in one way. At full size it runs under autocast to bfloat16, and when tiny in float32."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import flex_attention

from benchmarks.training.models import MODELS
from benchmarks.training.results import Training

_STEPS = 20
_SHAPES = 3  # that a run with dynamic shapes takes in turn
_COMPILE_KEYWORDS: dict[str, dict[str, Any]] = {
    "default": {},
    "dynamic": {"dynamic": True},
    "max-autotune": {"mode": "max-autotune"},
}


def use_flex_templates_on_cpu(replace: Callable[[Any, str, Any], None] = setattr) -> None:
    """PyTorch has C++ for FlexAttention on a CPU, and no backward pass. This takes it down the path for GPUs."""
    from torch._inductor.kernel.flex import flex_attention as lowering

    function = inspect.unwrap(lowering.flex_attention)
    source = inspect.getsource(function).replace('.type == "cpu"', '.type == "none"')
    (code,) = filter(inspect.iscode, compile(source, "<lowering>", "exec").co_consts)
    replace(function, "__code__", code)
    options = flex_attention._apply_kernel_options
    replace(flex_attention, "_validate_device", lambda *_: None)
    replace(flex_attention, "_apply_kernel_options", lambda *given: {**options(*given), "OUTPUT_LOGSUMEXP": True})


class Trainer:
    def __init__(self, model: str, mode: str, device: str, *, is_compiled: bool, is_tiny: bool) -> None:
        self.device = device
        self.is_tiny = is_tiny
        torch.manual_seed(0)
        with torch.device(device):
            self.model = MODELS[model](is_tiny)
            self.batches = [self.model.batch(index) for index in range(_SHAPES if mode == "dynamic" else 1)]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-2 if is_tiny else 2e-4, fused=True)
        self.loss_of = torch.compile(self.model, **_COMPILE_KEYWORDS[mode]) if is_compiled else self.model

    def step(self, index: int = 0) -> torch.Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=not self.is_tiny):
            loss = self.loss_of(*self.batches[index % len(self.batches)])
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def train(self) -> Training:
        start = time.perf_counter()
        losses = [self.step().item()]
        gradient_norms = [parameter.grad.norm().item() for parameter in self.model.parameters()]
        losses += [self.step(index).item() for index in range(1, _STEPS)]
        return Training(losses, gradient_norms, time.perf_counter() - start)
