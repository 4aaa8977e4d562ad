"""The thread pool, as LLVM text that needs only the C library. Python loads it, and an exported library links it.

launches        how a grid is run: alone, on the pool's own `workers`, or on OpenMP's threads
jobs            a grid as the threads share it, with the `areas` of scratch memory in which they run programs
crews           further threads, for programs that wait for each other
interruption    how a long launch is stopped
system          the C library
"""

from functools import cache

from tegula.backends.cpu.code import Module
from tegula.backends.cpu.machine import Machine
from tegula.backends.cpu.pool.crews import poll
from tegula.backends.cpu.pool.launches import run


@cache
def pool_text(machine: Machine) -> str:
    """Defines what `abi` describes."""
    module = Module(machine)
    run.define(module)
    poll.define(module)
    return module.text()
