"""Turns launches into compilations for an H100."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks.kernels import Code, tegula_code, triton_code
from benchmarks.machine import cpu_seconds
from benchmarks.workers import summary
from tegula.errors import CompilationError

TARGET = "sm_90a"


def compile_under_tegula(
    kernel: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], grid: Sequence[int]
) -> tuple[Any, Code]:
    """A kernel that the back end refuses still gives its IR."""
    start = cpu_seconds()
    error = ""
    try:
        compiled = kernel.for_target(TARGET).compile(*arguments, **keywords)
    except CompilationError as refusal:
        compiled = kernel.for_target("interpreter").compile(*arguments, **keywords)
        error = summary(refusal)
    seconds = cpu_seconds() - start
    code = tegula_code(compiled, grid)
    code.kernel.compile_seconds = seconds
    code.kernel.error = error
    return compiled, code


def _read_resources(compiled: Any) -> None:
    """Sets what Triton learns from the driver when it loads a kernel."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    registers, stack_bytes = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    compiled.n_regs = int(registers)
    compiled.n_spills = int(stack_bytes) // 4


def compile_under_triton(
    kernel: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], grid: Sequence[int]
) -> tuple[Any, Code]:
    start = cpu_seconds()
    compiled = kernel.run(*arguments, grid=grid, warmup=True, **keywords)
    seconds = cpu_seconds() - start
    _read_resources(compiled)
    code = triton_code(compiled, grid)
    code.kernel.compile_seconds = seconds
    return compiled, code


def intercept(compiler: str) -> dict[Any, Code]:
    """From now on nothing is launched. Each kernel that would be is added to the dictionary that this returns."""
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction

    codes: dict[Any, Code] = {}
    original = JITFunction.run
    compile_launch = compile_under_triton if compiler == "triton" else compile_under_tegula

    def run(kernel: Any, /, *arguments: Any, grid: Any, warmup: bool = False, **keywords: Any) -> Any:
        if warmup:
            return original(kernel, *arguments, grid=grid, warmup=True, **keywords)
        if callable(grid):
            grid = grid(dict(zip(kernel.arg_names, arguments, strict=False)) | keywords)
        compiled, code = compile_launch(kernel, arguments, keywords, grid)
        codes.setdefault(compiled, code)
        return compiled

    def skip_launch(compiled: Any, grid: Any) -> Callable[..., Any]:
        return lambda *_, **__: compiled

    JITFunction.run = run
    CompiledKernel.__getitem__ = skip_launch  # some packages keep what `run` returned, and launch that the next time
    return codes
