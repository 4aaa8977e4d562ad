"""Turns CUDA C++ into a cubin with NVRTC, and reports what only ptxas's log tells: spills and lost optimisations."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from tegula.errors import CompilationError, DeviceError, OutOfResources
from tegula.locks import ProcessLock, without_forks

_REMEMBERED = 32  # sources


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    registers: int  # of each thread
    spilled_bytes: int  # stored by each thread
    warnings: tuple[str, ...]  # from ptxas, such as a serialised wgmma or an ignored setmaxnreg


class NvrtcFailure(CompilationError):
    """NVRTC or ptxas refused the source."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class RegistersFull(NvrtcFailure, OutOfResources):
    """The same kernel might compile with instructions that need fewer registers at once."""


@cache
def _library() -> Any:
    way_out = "Install it with: pip install 'tegula[cuda]'"
    try:
        from cuda.bindings import nvrtc
    except ImportError:
        raise DeviceError(f"compiling for a GPU needs the package cuda-bindings. {way_out}") from None
    try:
        nvrtc.nvrtcVersion()  # the first call loads the library
    except (RuntimeError, OSError):
        raise DeviceError(f"compiling for a GPU needs NVRTC, and libnvrtc was not found. {way_out}") from None
    return nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise DeviceError(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else values


def _fetch(program: Any, what: str) -> bytes:
    nvrtc = _library()
    output = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, output))
    return bytes(output)


def _text(program: Any, what: str) -> str:
    return _fetch(program, what).rstrip(b"\0").decode(errors="replace")


@cache
def version() -> str:
    """NVRTC's release, such as "13.0", which belongs in the key of anything that it compiled."""
    return "{}.{}".format(*_checked(_library().nvrtcVersion()))


def read_log(log: str) -> tuple[int, int, tuple[str, ...]]:
    """The registers, the spilled bytes and the warnings that ptxas reports."""
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)), default=0)
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    # ptxas files its most costly findings under "info", with a code.
    warnings = re.findall(r"^ptxas.*?(?:warning\s*:|\(C\d+\)|(?=Potential Performance Loss))\s*(.+)$", log, re.M)
    return registers, spilled, tuple(dict.fromkeys(warnings))


def compile_source(source: str, name: str, target: str, *, fuse: bool = True) -> Binary:
    """Compiles for a target such as "sm_90a". With `fuse`, a product and a sum may become one FMA.

    A tuner's configurations often differ only in hints that leave the source as it is, so recent ones are remembered.
    """
    with _lock_of(source).held():
        return _compile(source, name, target, fuse)


@lru_cache(_REMEMBERED)
def _lock_of(source: str) -> ProcessLock:
    return ProcessLock()


@lru_cache(_REMEMBERED)
@without_forks()
def _compile(source: str, name: str, target: str, fuse: bool) -> Binary:
    nvrtc = _library()
    options = [
        f"--gpu-architecture={target}",
        "--std=c++17",
        "--generate-line-info",
        "--minimal",  # declares no textures and no device runtime, which saves parsing them
        f"--fmad={str(fuse).lower()}",
        "--ptxas-options=-v",
    ]
    if float(version()) >= 12.9:
        # Where a driver is installed, NVRTC would start it to look in its cache. A hit there has no ptxas log, and a
        # process that has started the driver cannot fork.
        options.append("--no-cache")
    file_name = re.sub(r"\W", "_", name, flags=re.ASCII) + ".cu"
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), file_name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _text(program, "ProgramLog")
        if status:
            failure = RegistersFull if "Register allocation failed" in log else NvrtcFailure
            raise failure(f"NVRTC {version()} cannot compile {name} for {target}:\n{log.strip()}", log)
        return Binary(_fetch(program, "CUBIN"), _text(program, "PTX"), *read_log(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
