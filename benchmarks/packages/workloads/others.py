"""SageAttention, and PyTorch's own block-sparse product."""

import torch

from benchmarks.packages.workloads.inputs import Call, imported, rand, randn


def sage_attention() -> Call:
    op = imported("sageattention.sageattn")
    q, k, v = (randn(2, 32, 4096, 128, dtype=torch.float16) for _ in range(3))
    return lambda: op(q, k, v)


def torch_bsr_dense_mm() -> Call:
    """A fifth of the blocks of 64 are present."""
    op = imported("torch.sparse._triton_ops.bsr_dense_mm")
    mask = (rand(64, 64) < 0.2).repeat_interleave(64, 0).repeat_interleave(64, 1)
    sparse = (randn(4096, 4096) * mask).to_sparse_bsr((64, 64))
    dense = randn(4096, 4096)
    return lambda: op(sparse, dense)
