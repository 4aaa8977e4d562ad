"""What is known of a compiled kernel, from either compiler, and the files that let a slow one be studied."""

import json
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tegula.ir.printer import to_text
from tegula.runtime import observers

COMPILERS = ("triton", "tegula")


@dataclass
class Kernel:
    name: str
    symbol: str = ""  # its name in a profile
    grid: list[int] = field(default_factory=list)
    num_warps: int = 0
    num_stages: int = 0
    registers: int = 0
    spills: int = 0  # in words of four bytes
    shared_bytes: int = 0
    compile_seconds: float | None = None  # of CPU time
    error: str = ""  # why it does not compile


@dataclass
class Code:
    kernel: Kernel
    files: dict[str, bytes]  # by suffix


def _facts(compiled: Any, symbol: str, grid: Sequence[int]) -> Kernel:
    return Kernel(
        compiled.name,
        symbol,
        grid=[int(side) for side in grid],
        num_warps=compiled.metadata.num_warps,
        num_stages=compiled.metadata.num_stages,
        registers=compiled.n_regs,
        spills=compiled.n_spills,
        shared_bytes=compiled.metadata.shared,
    )


def triton_code(compiled: Any, grid: Sequence[int]) -> Code:
    files = {"ttgir": compiled.asm["ttgir"].encode(), "cubin": compiled.asm["cubin"]}
    return Code(_facts(compiled, compiled.name, grid), files)


def tegula_code(compiled: Any, grid: Sequence[int]) -> Code:
    """`tegula.compile` takes the file "tile", which is the IR before any pass, with its options."""
    texts = {"tile": to_text(compiled.variation.applied(compiled.program.kernel)), "explain": compiled.explain()}
    for stage, suffix in (("scheduled", "scheduled"), ("cuda", "cu")):
        if stage in compiled.asm:
            texts[suffix] = compiled.asm[stage]
    files = {suffix: text.encode() for suffix, text in texts.items()}
    return Code(_facts(compiled, compiled.artifact.symbol, grid), files)


@contextmanager
def _triton_launches() -> Iterator[list[tuple[Any, Any]]]:
    from triton.compiler import CompiledKernel

    launches = []
    original = CompiledKernel.launch_metadata

    def launch_metadata(compiled: Any, grid: Any, *rest: Any) -> Any:  # every route to a launch calls it
        launches.append((compiled, grid))
        return original(compiled, grid, *rest)

    CompiledKernel.launch_metadata = launch_metadata
    try:
        yield launches
    finally:
        CompiledKernel.launch_metadata = original


@contextmanager
def _tegula_launches() -> Iterator[list[tuple[Any, Any]]]:
    launches: list[tuple[Any, Any]] = []
    record = observers.Recording()
    with observers.observing(record, all_threads=True):  # autograd launches from its own
        yield launches
    launches += [(launch.compiled, launch.grid) for launch in record.launches]


@contextmanager
def launched(compiler: str) -> Iterator[list[Code]]:
    """A list that, once the block ends, has each kernel that was launched in it, in order."""
    found: list[Code] = []
    with _triton_launches() if compiler == "triton" else _tegula_launches() as launches:
        yield found
    code_of = triton_code if compiler == "triton" else tegula_code
    distinct = {id(compiled): (compiled, grid) for compiled, grid in launches}
    found += [code_of(compiled, grid) for compiled, grid in distinct.values()]


def write_code(folder: Path, compiler: str, codes: Iterable[Code]) -> None:
    """Writes KERNEL.SUFFIX for Tegula, and KERNEL.triton.SUFFIX for Triton. A kernel's second variant is KERNEL-2."""
    folder.mkdir(parents=True, exist_ok=True)
    variants: Counter[str] = Counter()
    for code in codes:
        name = code.kernel.name[:200]  # Inductor's may be too long for a file
        variants[name] += 1
        stem = name if variants[name] == 1 else f"{name}-{variants[name]}"
        if compiler == "triton":
            stem += ".triton"
        (folder / f"{stem}.json").write_text(json.dumps(asdict(code.kernel), indent=1))
        for suffix, contents in code.files.items():
            (folder / f"{stem}.{suffix}").write_bytes(contents)


def archive(folder: Path, path: Path) -> None:
    with tarfile.open(path, "w:xz", preset=1) as file:
        for child in sorted(folder.glob("*")):
            file.add(child, child.name)
