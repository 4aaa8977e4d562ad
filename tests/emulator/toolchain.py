"""Compiles the runtime once and each kernel once, into a cache on disk that processes share."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock

from tests.emulator.errors import EmulatorError

RUNTIME = Path(__file__).with_name("runtime")
FLAGS = (
    *("-std=c++17", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions"),
    *("-fno-strict-aliasing", "-ffp-contract=off"),
)
RUNTIME_FLAGS = (
    *(*FLAGS, "-O2", "-fwrapv", "-fno-semantic-interposition", "-Wl,-Bsymbolic"),
    "-U_FORTIFY_SOURCE",  # a finding jumps from one stack to another
    *("-fno-omit-frame-pointer", "-fno-optimize-sibling-calls"),  # positions are read from the chain of frames
)
KERNEL_FLAGS = (
    *(*FLAGS, "-w", "-fmax-errors=3", "-fsigned-char", "-fno-builtin", "-fno-rtti", "-nostdlib"),
    *("-fno-asynchronous-unwind-tables", "-fno-stack-protector"),
    "-O0",  # every access of the source is made, and so checked
    *("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "--param=tsan-distinguish-volatile=1"),
    "-fsanitize=signed-integer-overflow",  # the host would wrap, where NVRTC assumes that nothing does
    "-fno-elide-constructors",  # or a vector is stored by its elements, and its alignment goes unchecked
)
DEBUG_FLAGS = ("-gdwarf-4", "-g1")  # addr2line misnames files under DWARF 5


def runtime_library() -> Path:
    library = _folder() / "runtime.so"
    if not library.exists():
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                source = "".join(f'#include "{path.name}"\n' for path in sorted(RUNTIME.glob("*.cpp")))
                _compile(source, RUNTIME_FLAGS, library, "-lrt")
    return library


def kernel_library(source: str, debug: bool = False) -> Path:
    library = _folder() / f"{_digest(source)}{'.debug' * debug}.so"
    if not library.exists():
        _compile(source, KERNEL_FLAGS + DEBUG_FLAGS * debug, library, str(runtime_library()))
    return library


def name_positions(finding: str, source: str) -> str:
    """Replaces each `<at 1a2b 3c4d>` by source lines. Debug information changes no code, so it is built only now."""
    pattern = re.compile(r" ?<at((?: [0-9a-f]+)*)>")
    addresses = sorted({address for found in pattern.findall(finding) for address in found.split()})
    lines = {}
    if addresses and shutil.which("addr2line"):
        command = ["addr2line", "-s", "-e", kernel_library(source, debug=True), *addresses]
        output = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
        lines = dict(zip(addresses, (line.split(" (")[0] for line in output.splitlines()), strict=False))

    def name(match: re.Match) -> str:
        chain = dict.fromkeys(lines.get(address, "?") for address in match[1].split())
        known = [line for line in chain if not line.startswith(("cuda.h:", "?"))]
        return " at " + ", called from ".join(known) if known else ""

    return pattern.sub(name, finding)


@cache
def _folder() -> Path:
    sources = "".join(path.read_text() for path in sorted(RUNTIME.iterdir()))
    version = _digest(repr((sources, RUNTIME_FLAGS, KERNEL_FLAGS, DEBUG_FLAGS, platform.machine())))
    root = Path(tempfile.gettempdir(), f"tegula-emulator-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.stat().st_uid != os.getuid():
        raise EmulatorError(f"{root} belongs to another user, so its libraries cannot be trusted; set TMPDIR")
    (root / version).mkdir(exist_ok=True)
    return root / version


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _compile(source: str, flags: tuple[str, ...], library: Path, *libraries: str) -> None:
    if not shutil.which("g++"):
        raise EmulatorError("the emulator needs g++ 11 or later on the PATH")
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        output = Path(folder, library.name)
        command = ["g++", *flags, f"-I{RUNTIME}", "-xc++", "-", "-xnone", *libraries, "-o", output]
        result = subprocess.run(command, input=source.encode(), capture_output=True)
        if result.returncode:
            raise EmulatorError(f"g++ rejects the source:\n{result.stderr.decode(errors='replace')[:4000]}")
        output.replace(library)
