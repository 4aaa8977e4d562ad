"""Compiles tile IR to machine code for CPUs, through LLVM.

lowering        the whole way, from a kernel to an artifact
program         control flow, and the buffers of stored tiles
loops/          tiles as fused loops over vectors
dot/            matrix products
elements/       what an op does to one vector
code/, native   writing LLVM IR, and calling LLVM
abi             how the result is called
pool/           the threads that call it
"""

from tegula.backends.cpu.dot.instructions import packed_size, runs_dots_on_amx
from tegula.backends.cpu.lowering import assembly, lower
from tegula.backends.cpu.machine import host_identity, machine_for

__all__ = ["assembly", "host_identity", "lower", "machine_for", "packed_size", "runs_dots_on_amx"]
