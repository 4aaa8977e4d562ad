"""The public ops. Each function spells its options, and hands the call to the adapter of its arrays."""

from tegula.frameworks.bench_registry import bench_registry as bench_registry
from tegula.ops import blocksparse
from tegula.ops.attending import attention
from tegula.ops.convolutions import conv, conv_bprop, conv_transpose, conv_wgrad
from tegula.ops.custom import define
from tegula.ops.products import dot, grouped_matmul, matmul, tiled_matmul, tiled_matmul_out

__all__ = [
    "attention",
    "blocksparse",
    "conv",
    "conv_bprop",
    "conv_transpose",
    "conv_wgrad",
    "define",
    "dot",
    "grouped_matmul",
    "matmul",
    "tiled_matmul",
    "tiled_matmul_out",
]
