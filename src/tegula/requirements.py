"""Refuses, by name and version, the systems and packages on which Tegula would crash.

Installers enforce none of this: they cannot exclude a kind of Python, and frameworks are installed apart from Tegula.
"""

import re
import sys
from pathlib import Path

from tegula.errors import VersionError

OLDEST = {
    "PyTorch": "2.9",  # has the switches for float32's precision
    "JAX": "0.8.1",  # the structures of XLA's foreign function interface were laid out otherwise before
    "typer": "0.16",  # works with today's click
}


def _release(version: str) -> list[int]:
    """2.9.0a0+cpu gives [2, 9, 0]."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def require(package: str, version: str) -> None:
    if _release(version) < _release(OLDEST[package]):
        raise VersionError(f"Tegula needs {package} {OLDEST[package]} or later, not {version}. Upgrade {package}.")


def _unsupported_python() -> str | None:
    version = sys.version.split()[0]
    if sys.platform in ("win32", "cygwin"):
        return "Windows. Use Linux, as under WSL"
    # Launches read arrays' fields from their objects' memory, which other builds lay out differently.
    if sys.implementation.name != "cpython" or sys.maxsize < 2**32:
        return f"{sys.implementation.name} {version} with {sys.maxsize.bit_length() + 1} bits. Use 64-bit CPython"
    if "t" in sys.abiflags:
        return f"free-threaded Python {version}. Use the standard build"
    return None


def check_python() -> None:
    if not (refused := _unsupported_python()):
        return
    message = f"Tegula does not run on {refused}."
    # The command imports the package before it can catch anything.
    if sys.orig_argv[1:3] == ["-m", "tegula"] or Path(sys.argv[0]).stem == "tegula":
        sys.exit(f"error: {message}")
    raise VersionError(message)


check_python()
