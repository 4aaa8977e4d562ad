"""What `--compile-only` prints and writes."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.kernels import Code, write_code
from benchmarks.tables import resources
from benchmarks.workers import Failure


def list_kernels(rehearse: Callable[[], list[Code]], compiler: str, folder: Path) -> bool:
    """Tells whether all of a workload's kernels compile. The folder has the workload's name."""
    try:
        codes = rehearse()
    except Failure as failure:
        print(f"{folder.name} FAILS: {failure.reason}\n{failure.trace}", flush=True)
        return False
    write_code(folder, compiler, codes)
    print(resources(folder.name, [code.kernel for code in codes]), end="\n\n", flush=True)
    return not any(code.kernel.error for code in codes)
