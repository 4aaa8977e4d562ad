"""The kinds of processor that code is made for, and which of them this one is. Nothing here loads LLVM needlessly.

Code is compiled for a level of the instruction set and not for one model, so a saved kernel runs on any processor
of its level or above.
"""

import ctypes
import platform
import sys
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cache

from tegula.errors import CompilationError, DeviceError

CACHE_LINE = 64  # bytes
CACHE_WAY = 4096  # Addresses that are so far apart share a set of the first cache


@dataclass(frozen=True)
class Machine:
    name: str
    architecture: str
    processor: str  # LLVM's name for the level
    flags: frozenset[str]  # all that it needs, by LLVM's names
    vector_bytes: int
    registers: int
    converts_halves: bool = True
    masked_from: int = 16  # the least element size in bytes that a masked load or store takes in one instruction
    unroll: int = 4  # a dot's steps that share their address arithmetic, which would fill a four-wide front end
    extensions: frozenset[str] = frozenset()  # the flags that its level lacks, which only dots use

    def extended(self, name: str, *flags: str) -> "Machine":
        return replace(self, name=name, flags=self.flags.union(flags), extensions=self.extensions.union(flags))

    @property
    def has_amx(self) -> bool:
        return "amx-tile" in self.flags

    @property
    def fuses(self) -> bool:
        """Whether a multiply-add rounds only once."""
        return "fma" in self.flags or self.architecture == "aarch64"

    @property
    def lanes(self) -> int:
        """How many 32-bit elements a register holds."""
        return self.vector_bytes // 4


_V3 = frozenset({"avx2", "fma", "f16c", "bmi2", "movbe"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

_AVX2 = Machine("avx2", "x86_64", "x86-64-v3", _V3, 32, 16, masked_from=4)
_AVX512 = Machine("avx512", "x86_64", "x86-64-v4", _V4, 64, 32, masked_from=1)
_AVX512_VNNI = _AVX512.extended("avx512vnni", "avx512vnni")
_AVX512_BF16 = _AVX512_VNNI.extended("avx512bf16", "avx512bf16")

# An artifact names its machine by its place here, so new ones go at the end.
MACHINES = (
    _AVX512,
    _AVX2,
    Machine("sse2", "x86_64", "x86-64", frozenset(), 16, 16, converts_halves=False),
    Machine("neon", "aarch64", "generic", frozenset(), 16, 32, unroll=1),  # unrolled, LLVM hoists loads and spills
    _AVX2.extended("avxvnni", "avxvnni"),
    _AVX512_VNNI,
    _AVX512_BF16,
    _AVX512_VNNI.extended("amx", "amx-tile", "amx-bf16", "amx-int8"),
)

# Linux saves the tile registers only for a process that has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
AMX_REQUEST = (158, 0x1023, 18)


@cache
def _host_flags() -> frozenset[str]:
    try:
        with open("/proc/cpuinfo") as lines:
            flags = next(line for line in lines if line.startswith("flags")).split()
        return frozenset(flag.replace("amx_", "amx-").replace("_", "") for flag in flags)  # as LLVM spells them
    except (OSError, StopIteration):
        import llvmlite.binding as llvm

        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@cache
def _is_granted_amx() -> bool:
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST)) == 0


def lacking(machine: Machine) -> str:
    """What keeps this process from running the machine's code. It is empty if nothing does."""
    name = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)
    if machine.architecture != architecture:
        return f"it is not {machine.architecture}"
    if machine.flags and (missing := machine.flags - _host_flags()):
        return f"it lacks {', '.join(sorted(missing))}"
    if machine.has_amx and not _is_granted_amx():
        return "the operating system refuses the use of AMX"
    return ""


def runs_here(machine: Machine) -> bool:
    return not lacking(machine)


def least_machine(machine: Machine, features: Set[str]) -> Machine:
    """The one of the same level that has these extensions and the fewest others, so that saved code runs widely."""
    able = [each for each in MACHINES if each.processor == machine.processor and features <= each.flags]
    return min(able, key=lambda each: len(each.flags))


@cache
def host_machine() -> Machine:
    """The one with most features. But on a processor with AMX, AVX-512 BF16 is slower than widening to float32."""
    for machine in sorted(MACHINES, key=lambda each: len(each.flags), reverse=True):
        if runs_here(machine) and not (machine is _AVX512_BF16 and "amx-tile" in _host_flags()):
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
