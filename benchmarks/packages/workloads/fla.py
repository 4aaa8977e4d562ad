"""Flash Linear Attention. Its tensors are [batch, time, head, feature]."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from benchmarks.packages.workloads.inputs import Call, imported, rand, randn, trained

SHAPE = (2, 4096, 16, 128)


def _qkv() -> tuple[Tensor, Tensor, Tensor]:
    return randn(*SHAPE), normalize(randn(*SHAPE), dim=-1), randn(*SHAPE)


def _decay(*shape: int) -> Tensor:
    return logsigmoid(randn(*shape, dtype=torch.float32) + 2) / 8


def fla_chunk_gla() -> Call:
    return trained(imported("fla.ops.gla.chunk_gla"), *_qkv(), _decay(*SHAPE))


def fla_delta_rule() -> Call:
    return trained(imported("fla.ops.delta_rule.chunk_delta_rule"), *_qkv(), rand(*SHAPE[:3]).bfloat16())


def fla_gated_delta_fwd() -> Call:
    """On Hopper, fla refuses the backward pass under Triton 3.6."""
    op = imported("fla.ops.gated_delta_rule.chunk_gated_delta_rule")
    q, k, v = _qkv()
    g = _decay(*SHAPE[:3])
    beta = rand(*SHAPE[:3]).bfloat16()
    return lambda: op(q, k, v, g, beta, output_final_state=True)


def fla_retention() -> Call:
    return trained(imported("fla.ops.retention.chunk_retention"), *_qkv())


def fla_nsa() -> Call:
    """Each token attends to 16 blocks of 64 that are chosen at random from its past."""
    op = imported("fla.ops.nsa.parallel_nsa")
    length = 8192
    future = torch.arange(length // 64, device="cuda") * 64 > torch.arange(length, device="cuda")[:, None, None]
    blocks = (rand(1, length, 2, length // 64) + future).argsort(-1)[..., :16].sort(-1).values
    q, k, v = (randn(1, length, heads, 128) for heads in (32, 2, 2))
    return trained(lambda *qkv: op(*qkv, block_indices=blocks, block_counts=16, block_size=64), q, k, v)


def fla_attention() -> Call:
    q, k, v = (randn(2, 4096, heads, 128) for heads in (32, 8, 8))
    return trained(imported("fla.ops.attn.parallel_attn"), q, k, v)


def fla_recurrent_gla() -> Call:
    q, k, v = (each[:, :512].contiguous() for each in _qkv())
    return trained(imported("fla.ops.gla.fused_recurrent_gla"), q, k, v, _decay(*q.shape))


def fla_gated_delta_decode() -> Call:
    op = imported("fla.ops.gated_delta_rule.fused_recurrent_gated_delta_rule")
    q, k, v = (randn(128, 1, 32, 128) for _ in range(3))
    gates = {"g": _decay(128, 1, 32), "beta": rand(128, 1, 32), "initial_state": rand(128, 32, 128, 128)}
    return lambda: op(q, k, v, **gates, output_final_state=True, use_qk_l2norm_in_kernel=True)


def fla_hgrn() -> Call:
    return trained(imported("fla.ops.hgrn.chunk_hgrn"), randn(4, 4096, 2048), _decay(4, 4096, 2048).bfloat16())


def fla_causal_conv() -> Call:
    op = imported("fla.modules.causal_conv1d.ops.causal_conv1d")
    return trained(lambda *inputs: op(*inputs, activation="silu"), randn(2, 4096, 4096), randn(4096, 4), randn(4096))


def fla_norm_gate() -> Call:
    op = imported("fla.modules.norm.fused_norm_gate.rms_norm_gated")
    x, _, gate = _qkv()
    return trained(lambda *inputs: op(*inputs, None), x, gate, randn(128))


def fla_rotary() -> Call:
    op = imported("fla.modules.rotary.ops.rotary_embedding")
    angle = randn(4096, 64)
    cos = angle.cos()
    sin = angle.sin()
    return trained(lambda x: op(x, cos, sin), randn(2, 4096, 32, 128))
