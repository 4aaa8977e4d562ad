"""Workloads that no optimisation was led by. They show whether a gain on the others carries over."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from benchmarks.packages.workloads.inputs import (
    Call,
    awq_weights,
    imported,
    integers,
    rand,
    randn,
    shuffled,
    trained,
    zeros,
)
from benchmarks.packages.workloads.vllm import PAGE, QUANTIZATION


def fla_rwkv6() -> Call:
    r, k, v = (randn(2, 4096, 32, 64) for _ in range(3))
    decay = logsigmoid(randn(2, 4096, 32, 64) + 2)
    return trained(imported("fla.ops.rwkv6.chunk_rwkv6"), r, k, v, decay, randn(32, 64))


def fla_based() -> Call:
    q, k, v = (randn(2, 2048, 16, features) for features in (16, 16, 128))
    return trained(imported("fla.ops.based.parallel_based"), q, k, v)


def liger_jsd() -> Call:
    op = imported("liger_kernel.ops.jsd.LigerJSDFunction").apply
    student, teacher = (randn(2048, 32000, dtype=torch.float32).log_softmax(-1) for _ in range(2))
    return trained(lambda x: op(x, teacher, None, 0.5, -100, None, None), student)


def liger_dyt() -> Call:
    op = imported("liger_kernel.ops.dyt.LigerDyTFunction").apply
    return trained(op, randn(16384, 4096), rand(1).bfloat16(), randn(4096), randn(4096))


def mamba_gated_norm() -> Call:
    op = imported("mamba_ssm.ops.triton.layernorm_gated.rmsnorm_fn")
    x, gate = (randn(8192, 5120) for _ in range(2))
    return trained(lambda x, weight, z: op(x, weight, None, z, norm_before_gate=False), x, randn(5120), gate)


def vllm_block_int8(m: int = 2048, n: int = 4096, k: int = 7168) -> Call:
    op = imported(f"{QUANTIZATION}.utils.int8_utils.w8a8_block_int8_matmul")
    a, b = (integers(-127, 128, rows, k, dtype=torch.int8) for rows in (m, n))
    return partial(op, a, b, rand(m, k // 128), rand(n // 128, k // 128), [128, 128], torch.bfloat16)


def vllm_awq_gemm() -> Call:
    """32 rows, with K in eight parts."""
    op = imported(f"{QUANTIZATION}.awq_triton.awq_gemm_triton")
    return partial(op, randn(32, 4096, dtype=torch.float16), *awq_weights(), 8)


def vllm_cache_write(tokens: int = 16384) -> Call:
    op = imported("vllm.attention.ops.triton_reshape_and_cache_flash.triton_reshape_and_cache_flash")
    k, v = (randn(tokens, 8, 128) for _ in range(2))
    caches = [zeros(2 * tokens // PAGE, PAGE, 8, 128) for _ in range(2)]
    slots = shuffled(2 * tokens)[:tokens].long()
    scale = rand(1).fill_(1)

    def call() -> Any:
        op(k, v, *caches, slots, "auto", scale, scale)
        return caches

    return call


def gems_bmm() -> Call:
    return partial(imported("flag_gems.bmm"), randn(32, 1024, 1024), randn(32, 1024, 1024))


def gems_topk() -> Call:
    return partial(imported("flag_gems.topk"), randn(256, 32768, dtype=torch.float32), 8)
