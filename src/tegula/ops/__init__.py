"""Ops: kernels in the public language, with their shape checks and gradient rules."""

from tegula.ops import blocksparse
from tegula.ops.convolution import conv, conv_bprop, conv_transpose, conv_wgrad
from tegula.ops.defined import define
from tegula.ops.products import dot, matmul
from tegula.ops.registry import bench_registry as bench_registry
from tegula.ops.tiled import tiled_matmul, tiled_matmul_out

__all__ = [
    "blocksparse",
    "conv",
    "conv_bprop",
    "conv_transpose",
    "conv_wgrad",
    "define",
    "dot",
    "matmul",
    "tiled_matmul",
    "tiled_matmul_out",
]
