"""Each model gives a function that runs one training step. `compiled` is `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[[], None]
Compiler = Callable[..., Any]


def llama(compiled: Compiler, device: str) -> Step:
    """Two layers, in bfloat16."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=2,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=32000,
        max_position_embeddings=2048,
        use_cache=False,
    )
    with torch.device(device):
        model = compiled(LlamaForCausalLM(config).to(torch.bfloat16).train())
    tokens = torch.randint(32000, (2, 2048), device=device)
    return lambda: model(input_ids=tokens, labels=tokens).loss.backward()


def _convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> Any:
    return nn.Sequential(nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, 64, 1), nn.ReLU(), _convolution(64, 64, 3), nn.ReLU(), _convolution(64, 256, 1)
        )
        self.skip = nn.Identity() if inputs == 256 else _convolution(inputs, 256, 1)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def resnet(compiled: Compiler, device: str) -> Step:
    """ResNet-50's stem, two of its bottlenecks and its head, channels last under autocast."""
    with torch.device(device):
        stem = _convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 1000)
        model = nn.Sequential(*stem, Bottleneck(64), Bottleneck(256), *head).to(memory_format=torch.channels_last)
    images = torch.randn(64, 3, 224, 224, device=device).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (64,), device=device)
    loss_of = compiled(lambda images, labels: nn.functional.cross_entropy(model(images), labels))

    def step() -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(images, labels)
        loss.backward()

    return step


def flex(compiled: Compiler, device: str) -> Step:
    """FlexAttention: causal with heads of 128, then a sliding window with ALiBi and heads of 64."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = 4096
    attend = compiled(flex_attention, dynamic=False)
    slopes = torch.rand(16, device=device) / 16

    def causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query >= key

    def window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key <= length // 4)

    def alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + slopes[head] * (key - query)

    def step() -> None:
        for features, modify, keep in ((128, None, causal), (64, alibi, window)):
            mask = create_block_mask(keep, None, None, length, length, device=device)
            shape = 4, 16, length, features
            q, k, v = (torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
            out = attend(q, k, v, score_mod=modify, block_mask=mask)
            out.backward(torch.randn_like(out))

    return step


MODELS = {"llama": llama, "resnet": resnet, "flex": flex}
