"""A Llama's and a ResNet's blocks at sizes for a CPU, and their parts. Each gives a module and its inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.inductor.models import Bottleneck
from benchmarks.training.models import LlamaLayer, rotate


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def _images(channels: int, side: int) -> Tensor:
    return torch.randn(8, channels, side, side).contiguous(memory_format=torch.channels_last).requires_grad_()


def _norm_and_relu() -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(64), nn.ReLU())


BLOCKS: dict[str, Callable[[], tuple[nn.Module, list[Any]]]] = {
    "llama": lambda: (LlamaLayer(512, 64), [_normal(2, 256, 512), torch.randn(256, 32)]),
    "resnet": lambda: (Bottleneck(256).to(memory_format=torch.channels_last), [_images(256, 28)]),
    "rms norm": lambda: (nn.RMSNorm(1024), [_normal(1024, 1024)]),
    "rotary": lambda: (_Function(rotate), [_normal(2, 8, 512, 64), torch.randn(512, 32)]),
    "swiglu": lambda: (_Function(lambda x, y: functional.silu(x) * y), [_normal(512, 1408), _normal(512, 1408)]),
    "cross entropy": lambda: (nn.CrossEntropyLoss(), [_normal(256, 8000), torch.randint(8000, (256,))]),
    "batch norm": lambda: (_norm_and_relu(), [_images(64, 56)]),
    "channels first": lambda: (_norm_and_relu(), [_normal(8, 64, 56, 56)]),
    "max pool": lambda: (nn.MaxPool2d(3, 2, 1), [_images(64, 56)]),
    "average pool": lambda: (nn.AdaptiveAvgPool2d(1), [_images(256, 28)]),
    "layout": lambda: (_Function(lambda x: x.contiguous()), [_images(64, 56)]),
}
