"""Compiles tile IR to machine code for CPUs, through LLVM.

lowering        the whole way, from a kernel to an artifact
schedule        which ops share a loop nest, and which tiles are stored
program         control flow, and the buffers of stored tiles in `scratch`
nests, sweeps   fused loops at the vector width, with `windows` to find where they need no mask
dots            operands for the `microkernels`
tiles           any elements of any value, with `memory` for accesses and `arithmetic` for the rest
code, native    writing LLVM IR, and calling LLVM
abi             how the result is called, and the thread pool
"""

from tegula.backends.cpu.lowering import assembly, lower
from tegula.backends.cpu.machine import host_identity

__all__ = ["assembly", "host_identity", "lower"]
