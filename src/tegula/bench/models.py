"""Well-known models, written with `torch.nn` alone. Each gives the scores of its classes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEAD_DIM = 64


def _normalised(inputs: int, outputs: int, taps: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if is_bottleneck else width
        if is_bottleneck:
            layers = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        else:
            layers = [(inputs, width, 3, stride), (width, width, 3)]
        parts = [part for sizes in layers for part in (_normalised(*sizes), nn.ReLU(inplace=True))]
        self.body = nn.Sequential(*parts[:-1])
        self.skip = nn.Identity() if inputs == self.outputs else _normalised(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu_()


def resnet(depths: tuple[int, ...], is_bottleneck: bool, classes: int) -> nn.Module:
    """`depths` counts the blocks of each stage."""
    model = nn.Sequential(_normalised(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    channels = 64
    for stage, depth in enumerate(depths):
        for number in range(depth):
            block = _Residual(channels, 64 << stage, 2 if stage and not number else 1, is_bottleneck)
            model.append(block)
            channels = block.outputs
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)])


class _Decoder(nn.Module):
    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        hidden = width * 11 // 4
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        angles = torch.outer(torch.arange(length), 10000 ** -torch.arange(0, 1, 2 / _HEAD_DIM))
        self.cosines = nn.Buffer(torch.cat([angles.cos(), angles.cos()], 1))
        self.sines = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], 1))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        layers = self.query, self.key, self.value
        q, k, v = (layer(normed).unflatten(2, (-1, _HEAD_DIM)).transpose(1, 2) for layer in layers)
        q, k = (each * self.cosines + each.roll(_HEAD_DIM // 2, -1) * self.sines for each in (q, k))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def llama(layers: int, width: int, length: int, vocabulary: int) -> nn.Module:
    decoders = (_Decoder(width, length) for _ in range(layers))
    head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)
    return nn.Sequential(nn.Embedding(vocabulary, width), *decoders, *head)
