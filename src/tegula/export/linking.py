"""Builds the shared library with the system's C compiler: $CC with $CFLAGS, or else cc."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tegula.export.memory import ExportError


def find_compiler() -> list[str]:
    try:
        command, flags = (shlex.split(os.environ.get(variable, "")) for variable in ("CC", "CFLAGS"))
    except ValueError as error:
        raise ExportError(f"CC or CFLAGS cannot be read as words of a command: {error}") from None
    for program in command[:1] or ["cc", "gcc", "clang"]:
        if path := shutil.which(program):
            return [os.path.abspath(path), *command[1:], "-O2", *flags]
    raise ExportError(
        f"linking an exported library needs a C compiler, and {(command or ['cc'])[0]} was not found. "
        "Install gcc or clang, or name one in CC."
    )


def link_library(compiler: list[str], name: str, files: dict[str, bytes], folder: Path) -> None:
    """Compiles exported.c. The header and the library reach the folder by renaming, so neither is ever half written."""
    library = f"lib{name}.so"
    # Only the header's names are visible, so that a program can hold many such libraries.
    files = files | {"symbols.map": f"{{ global: {name}; {name}_*; local: *; }};".encode()}
    command = [
        *(*compiler, "-std=gnu11", "-D_GNU_SOURCE", "-fwrapv", "-fPIC", "-shared", "-o", library, "exported.c"),
        *(each for each in files if each.endswith(".o")),
        # It is never unloaded, since its threads outlive its calls.
        f"-Wl,-soname,{library},--version-script=symbols.map,-z,defs,-z,nodelete,-z,noexecstack",
        *("-pthread", "-ldl", "-lm"),
    ]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".tegula-") as building:
            for file, contents in files.items():
                Path(building, file).write_bytes(contents)
            result = subprocess.run(command, cwd=building, capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise ExportError(f"{compiler[0]} could not build {library}:\n{result.stderr[:4000]}")
            for file in library, f"{name}.h":
                Path(building, file).replace(folder / file)
    except OSError as error:
        raise ExportError(f"cannot write the library to {folder}: {error}") from None
