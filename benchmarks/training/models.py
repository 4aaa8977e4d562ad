"""Three models that give their own loss. Each has a size that keeps a GPU busy, and a tiny one for a CPU.

A model's `batch(index)` makes its inputs. Their shapes follow the index, which only a run with dynamic shapes varies.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention


def _split_heads(x: Tensor, features: int) -> Tensor:
    return x.unflatten(-1, (-1, features)).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    cosines = angles.cos()
    sines = angles.sin()
    return torch.cat([low * cosines - high * sines, high * cosines + low * sines], -1).to(x.dtype)


def _projections(count: int, inputs: int, outputs: int) -> nn.ModuleList:
    return nn.ModuleList(nn.Linear(inputs, outputs, bias=False) for _ in range(count))


class LlamaLayer(nn.Module):
    def __init__(self, width: int, head_features: int) -> None:
        super().__init__()
        self.head_features = head_features
        self.attention_norm = nn.RMSNorm(width, 1e-5)
        self.into_heads = _projections(3, width, width)
        self.out_of_heads = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, 1e-5)
        self.gate_and_up = _projections(2, width, width * 11 // 4)
        self.down = nn.Linear(width * 11 // 4, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (_split_heads(project(normed), self.head_features) for project in self.into_heads)
        attended = functional.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, is_causal=True)
        x = x + self.out_of_heads(_join_heads(attended))
        normed = self.mlp_norm(x)
        gate, up = (project(normed) for project in self.gate_and_up)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    """Two layers of 1,024 features, on 16 sequences of 1,024 tokens."""

    def __init__(self, tiny: bool) -> None:
        super().__init__()
        width = 16 if tiny else 1024
        head_features = 8 if tiny else 128
        self.vocabulary = 24 if tiny else 8192
        self.sequences = 3 if tiny else 16
        self.length = 20 if tiny else 1024
        self.embedding = nn.Embedding(self.vocabulary, width)
        self.layers = nn.ModuleList(LlamaLayer(width, head_features) for _ in range(1 if tiny else 2))
        self.norm = nn.RMSNorm(width, 1e-5)
        self.head = nn.Linear(width, self.vocabulary, bias=False)
        self.frequencies = nn.Buffer(10000 ** -(torch.arange(0, head_features, 2) / head_features))

    def batch(self, index: int) -> tuple[Any, ...]:
        tokens = torch.randint(self.vocabulary, (self.sequences, self.length - 3 * index))
        return tokens, tokens.roll(-1, 1)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.frequencies
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


class _BasicBlock(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        super().__init__(first, nn.BatchNorm2d(channels), nn.ReLU(), second, nn.BatchNorm2d(channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(super().forward(x) + x)


class ResNet(nn.Module):
    """ResNet-18's stem, first stage and head, on 128 images of 224x224 with their channels last."""

    def __init__(self, tiny: bool) -> None:
        super().__init__()
        channels = 4 if tiny else 64
        self.images = 6 if tiny else 128
        self.side = 16 if tiny else 224
        self.classes = 5 if tiny else 1000
        stem = nn.Conv2d(3, channels, 7, 2, 3, bias=False), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        blocks = [_BasicBlock(channels) for _ in range(1 if tiny else 2)]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, self.classes)
        self.layers = nn.Sequential(*stem, *blocks, *head).to(memory_format=torch.channels_last)

    def batch(self, index: int) -> tuple[Any, ...]:
        images = torch.randn(self.images - index, 3, self.side, self.side)
        return images.contiguous(memory_format=torch.channels_last), torch.randint(self.classes, (len(images),))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(images), labels)


def _causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return query >= key


class Flex(nn.Module):
    """A layer of causal FlexAttention with 8 heads of 128, on 2 sequences of 16,384 tokens."""

    def __init__(self, tiny: bool) -> None:
        super().__init__()
        self.width = 32 if tiny else 1024
        self.head_features = 16 if tiny else 128
        self.length = 256 if tiny else 16384
        self.into_heads = _projections(3, self.width, self.width)
        self.out_of_heads = nn.Linear(self.width, self.width, bias=False)

    def batch(self, index: int) -> tuple[Any, ...]:
        length = self.length - 40 * index
        x = torch.randn(2, length, self.width)
        x += torch.randn(2, 1, self.width)  # a sequence's own offset, which attention can learn to find
        return x, create_block_mask(_causal, None, None, length, length, device=x.device)

    def forward(self, x: Tensor, mask: BlockMask) -> Tensor:
        q, k, v = (_split_heads(project(x), self.head_features) for project in self.into_heads)
        if torch.compiler.is_compiling():
            attended = flex_attention(q, k, v, block_mask=mask)
        else:  # eager FlexAttention would keep every score
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return functional.mse_loss(self.out_of_heads(_join_heads(attended)).float(), x)


MODELS: dict[str, Any] = {"llama": Llama, "resnet": ResNet, "flex": Flex}
