"""The kinds of processor that code is made for, and which of them this one is. Nothing here loads LLVM needlessly.

Code is compiled for a level of the instruction set and not for one model, so a saved kernel runs on any processor
of its level or above.
"""

import platform
from dataclasses import dataclass
from functools import cache

from tegula.errors import CompilationError, DeviceError

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Machine:
    name: str
    architecture: str
    processor: str  # LLVM's name for the level
    flags: frozenset[str]  # what the level needs, by names that Linux and LLVM share
    vector_bytes: int
    registers: int
    converts_halves: bool = True
    masked_from: int = 16  # the least element size in bytes that a masked load or store takes in one instruction
    unroll: int = 4  # a dot's steps that share their address arithmetic, which would fill a four-wide front end

    @property
    def lanes(self) -> int:
        """How many 32-bit elements a register holds."""
        return self.vector_bytes // 4


_V3 = frozenset({"avx2", "fma", "f16c", "bmi2", "movbe"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# An artifact names its machine by its place here, so new ones go at the end.
MACHINES = (
    Machine("avx512", "x86_64", "x86-64-v4", _V4, 64, 32, masked_from=1),
    Machine("avx2", "x86_64", "x86-64-v3", _V3, 32, 16, masked_from=4),
    Machine("sse2", "x86_64", "x86-64", frozenset(), 16, 16, converts_halves=False),
    Machine("neon", "aarch64", "generic", frozenset(), 16, 32, unroll=1),  # unrolled, LLVM hoists loads and spills
)


@cache
def _host_flags() -> frozenset[str]:
    try:
        with open("/proc/cpuinfo") as lines:
            return frozenset(next(line for line in lines if line.startswith("flags")).split())
    except (OSError, StopIteration):
        import llvmlite.binding as llvm

        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def runs_here(machine: Machine) -> bool:
    name = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)
    return machine.architecture == architecture and (not machine.flags or machine.flags <= _host_flags())


@cache
def host_machine() -> Machine:
    for machine in MACHINES:
        if runs_here(machine):
            return machine
    raise DeviceError(f"the CPU back end needs x86-64 or ARM64, not {platform.machine()}. Set TEGULA_INTERPRET=1.")


def machine_for(target: str) -> Machine:
    if target == "cpu":
        return host_machine()
    named = {f"cpu:{machine.name}": machine for machine in MACHINES}
    if target not in named:
        raise CompilationError(f"unknown target {target!r}. The CPU targets are cpu, {', '.join(named)}.")
    return named[target]


@cache
def host_identity() -> str:
    """All that code compiled for "cpu" depends on, besides the kernel and Tegula itself."""
    import llvmlite

    return f"{platform.system()} {host_machine().name} llvmlite {llvmlite.__version__}"
