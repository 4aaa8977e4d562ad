"""Turns a Python function that launches kernels into a header and a shared library that need no Python.

memory          copies of the examples, and the regions of memory that launches use
recording       runs the function, and keeps every launch and the memory that it uses
verification    runs it again on other values, to prove that the launches are all that it does
interface       the header: the function's C name, and its parameters
sources         the C that repeats the launches, on top of library.c and cpu.c or cuda.c
linking         the system's C compiler
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def export(
    function: Callable[..., Any], example_args: Sequence[Any], folder: str | os.PathLike[str], name: str
) -> None:
    """Writes `name.h` and `libname.so`, whose function `name` does what `function(*example_args)` does.

    The C function takes a pointer for each array among the examples, one for each new array that `function` returns,
    and a stream. Shapes, strides and all other arguments are fixed. The examples are copied, and never changed.
    """
    # `tegula.export` is this function, so every program imports this file. Only one that exports needs the rest.
    from tegula.export.interface import checked_name, header
    from tegula.export.linking import find_compiler, link_library
    from tegula.export.memory import ExportError
    from tegula.export.recording import dry_runs, record
    from tegula.export.sources import library_files
    from tegula.export.verification import verified

    if not callable(function):
        raise ExportError(f"export takes a function that launches kernels or calls ops, not {function!r}")
    if not isinstance(example_args, list | tuple):
        raise ExportError(f"example_args must be a list or a tuple of arguments, not a {type(example_args).__name__}")
    name = checked_name(name)
    compiler = find_compiler()
    first = record(function, example_args)
    second = record(function, example_args, scrambled=True)
    recording = verified(first, second, list(dry_runs(function, example_args)))
    link_library(
        compiler, name, {f"{name}.h": header(name, recording).encode(), **library_files(name, recording)}, Path(folder)
    )
