"""Liger Kernel."""

from typing import Any

import torch

from benchmarks.packages.workloads.inputs import Call, imported, integers, rand, randn, trained

TOKENS = 16384


def _function(module: str, name: str) -> Any:
    return imported(f"liger_kernel.ops.{module}.Liger{name}Function").apply


def liger_moe() -> Call:
    op = _function("fused_moe", "FusedMoE")
    weights, chosen = rand(4096, 32).topk(4)
    experts = chosen.int()
    up = randn(32, 2 * 768, 2048, scale=0.02)
    down = randn(32, 2048, 768, scale=0.02)
    return trained(lambda x, up, down, w: op(x, up, down, experts, w), randn(4096, 2048), up, down, weights.bfloat16())


def liger_rms_norm() -> Call:
    op = _function("rms_norm", "RMSNorm")
    return trained(lambda x, w: op(x, w, 1e-6), randn(TOKENS, 4096), randn(4096))


def liger_rms_norm_heads() -> Call:
    """Qwen3's norm of each head."""
    op = _function("rms_norm", "RMSNorm")
    return trained(lambda x, w: op(x, w, 1e-6), randn(TOKENS * 16, 128), randn(128))


def liger_add_rms_norm() -> Call:
    op = _function("fused_add_rms_norm", "FusedAddRMSNorm")
    return trained(lambda *inputs: op(*inputs, 1e-6), randn(TOKENS, 3584), randn(TOKENS, 3584), randn(3584))


def liger_layer_norm() -> Call:
    op = _function("layer_norm", "LayerNorm")
    return trained(lambda *inputs: op(*inputs, 1e-5), randn(TOKENS, 4096), randn(4096), randn(4096))


def liger_group_norm() -> Call:
    op = _function("group_norm", "GroupNorm")
    x, weight, bias = (randn(*shape, dtype=torch.float32) for shape in [(16, 512, 4096), (512,), (512,)])
    return trained(lambda *inputs: op(*inputs, 512, 32, 1e-5), x, weight, bias)


def liger_swiglu() -> Call:
    return trained(_function("swiglu", "SiLUMul"), randn(4096, 14336), randn(4096, 14336))


def liger_geglu() -> Call:
    return trained(_function("geglu", "GELUMul"), randn(4096, 14336), randn(4096, 14336))


def liger_rope() -> Call:
    op = _function("rope", "Rope")
    angle = randn(1, 4096, 64).repeat(1, 1, 2)
    cos = angle.cos()
    sin = angle.sin()
    q, k = (randn(4, 4096, heads, 128).transpose(1, 2) for heads in (32, 8))
    return trained(lambda q, k: op(q, k, cos, sin), q, k)


def liger_cross_entropy() -> Call:
    op = _function("cross_entropy", "CrossEntropy")
    target = integers(0, 128256, 2048)
    return trained(lambda x: op(x, target, None), randn(2048, 128256))


def liger_linear_cross_entropy() -> Call:
    """GPT-2's vocabulary, whose rows are not aligned."""
    op = _function("fused_linear_cross_entropy", "FusedLinearCrossEntropy")
    target = integers(0, 50257, 4096)
    return trained(lambda x, w: op(x, w, target), randn(4096, 1024), randn(50257, 1024, scale=0.03))


def liger_softmax() -> Call:
    return trained(_function("softmax", "Softmax"), randn(TOKENS, 2048))


def liger_sparsemax() -> Call:
    op = _function("sparsemax", "Sparsemax")
    return trained(lambda x: op(x, -1), randn(4096, 4096, dtype=torch.float32))


def liger_embedding() -> Call:
    op = _function("experimental.embedding", "Embedding")
    index = integers(0, 32000, TOKENS)
    return trained(lambda table: op(table, index), randn(32000, 2048, dtype=torch.float32))
