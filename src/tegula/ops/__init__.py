"""Ops: kernels in the public language, with their shape checks and gradient rules."""

from tegula.ops import blocksparse
from tegula.ops.products import dot, matmul
from tegula.ops.registry import bench_registry as bench_registry
from tegula.ops.tiled import tiled_matmul, tiled_matmul_out

__all__ = ["blocksparse", "dot", "matmul", "tiled_matmul", "tiled_matmul_out"]
