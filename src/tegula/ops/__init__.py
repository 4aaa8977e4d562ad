"""Ops: kernels in the public language, with their shape checks and gradient rules."""

from tegula.library.convolution import conv, conv_bprop, conv_transpose, conv_wgrad
from tegula.library.custom import define
from tegula.library.matmul.planner import dot, matmul
from tegula.library.matmul.tiled import tiled_matmul, tiled_matmul_out
from tegula.library.planning.bench_registry import bench_registry as bench_registry
from tegula.ops import blocksparse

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
