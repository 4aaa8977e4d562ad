"""The disk cache: one file for each entry, named by a digest of everything that went into it.

Nothing here can fail a launch. A damaged entry is a miss, and a folder that cannot be written keeps nothing.
"""

import hashlib
import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tegula import storage
from tegula.errors import FormatError, TegulaError
from tegula.version import VERSION

DEFAULT_MEGABYTES = 2048
_ENTRY = re.compile(r"(\w*)-[0-9a-f]{32}\.(program|artifact|tuning)")
_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")
_ABANDONED_SECONDS = 3600
_CHECKS_PER_FILL = 64
_STARTED = time.time()
T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    path: Path
    kernel: str
    kind: str  # "artifact" for machine code, "tuning", or "program" for IR that an earlier release left
    size: int
    used: float  # seconds since the epoch


def folder() -> Path:
    if chosen := os.environ.get("TEGULA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "tegula")


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("TEGULA_CACHE_MEGABYTES") or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise TegulaError(f"TEGULA_CACHE_MEGABYTES must be a whole number, not {text!r}")
    return int(text) << 20


@cache
def compiler_digest() -> str:
    """Covers the compiler's own source, so that no edit to it can meet a stale entry."""
    package = Path(__file__).parent
    digest = hashlib.sha256(VERSION.encode())
    for parent, folders, names in os.walk(package):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            with suppress(OSError), open(os.path.join(parent, name), "rb") as file:
                digest.update(name.encode(errors="backslashreplace") + b"\0" + file.read())
                if _STARTED < os.fstat(file.fileno()).st_ctime <= time.time():
                    # An upgrade under a running process: what it compiles must not pass for the new compiler's work.
                    digest.update(os.urandom(16))
    return digest.hexdigest()


def path_of(kind: str, kernel: str, key: str) -> Path:
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    return folder() / f"{re.sub(r'[^A-Za-z0-9_]', '_', kernel)[:60]}-{digest[:32]}.{kind}"


def read(path: Path, shape: type[T]) -> T | None:
    try:
        record = storage.unpack(path.suffix[1:], path.read_bytes(), shape)
    except (OSError, FormatError):
        return None
    with suppress(OSError):
        os.utime(path)
    return record


def write(path: Path, record: Any) -> None:
    data = storage.pack(path.suffix[1:], record)
    limit = size_limit()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        storage.publish(path, data)
        # Listing a large cache costs more than a compile. A lottery weighted by size does it about once for each 64th
        # of the limit that is written, by however many short processes.
        if int.from_bytes(os.urandom(4)) * limit <= (len(data) * _CHECKS_PER_FILL) << 32:
            trim(limit)


def entries() -> list[Entry]:
    """The least recently used first. Other files in the folder are not the cache's, and are never touched."""
    found = []
    for path in _listing():
        if match := _ENTRY.fullmatch(path.name):
            with suppress(OSError):
                status = path.stat()
                found.append(Entry(path, match[1], match[2], status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def _listing() -> list[Path]:
    try:
        return list(folder().iterdir())
    except OSError:
        return []


def trim(limit: int) -> list[Entry]:
    """Removes entries until the rest fit in `limit` bytes, and returns them."""
    present = entries()
    removed = []
    excess = sum(entry.size for entry in present) - limit
    for entry in present:
        if excess > 0 or not limit:
            with suppress(OSError):
                entry.path.unlink()
                removed.append(entry)
                excess -= entry.size
    for path in _listing():
        with suppress(OSError):
            if _PARTIAL.fullmatch(path.name) and path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    return removed


def clear() -> list[Entry]:
    return trim(0)
