"""The one container for everything that is stored: cache entries, tuning results and saved kernels.

    TEGULA <kind> <format version>\\n
    <SHA-256 of all that follows, in hexadecimal>\\n
    <a line of JSON, in which {"bytes": [start, stop]} points into the rest>\\n
    <the rest>

Reading checks every field's type against the dataclass that it fills, and runs nothing.
"""

import codecs
import dataclasses
import hashlib
import json
import os
import re
import types
import typing
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tegula.errors import FormatError, TegulaError

FORMAT_VERSION = 1
_HEAD = re.compile(rb"TEGULA ([a-z]{1,20}) ([0-9]{1,9})(\r?\n)")
T = TypeVar("T")


def pack(kind: str, record: Any) -> bytes:
    rest = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            rest.extend(value)
            return {"bytes": [len(rest) - len(value), len(rest)]}
        return {part.name: getattr(value, part.name) for part in dataclasses.fields(value)}

    body = json.dumps(record, default=plain, separators=(",", ":")).encode() + b"\n" + rest
    return f"TEGULA {kind} {FORMAT_VERSION}\n{hashlib.sha256(body).hexdigest()}\n".encode() + body


def unpack(kind: str, data: bytes, shape: type[T]) -> T:
    """Raises FormatError with a clause that says what is wrong with the data."""
    data = data.removeprefix(codecs.BOM_UTF8)
    head = _HEAD.match(data)
    if not head:
        raise FormatError("it was not written by Tegula")
    if head[1].decode() != kind:
        raise FormatError(f"it holds Tegula's {head[1].decode()} data, not {kind} data")
    if int(head[2]) != FORMAT_VERSION:
        raise FormatError(f"it has format version {int(head[2])}, and this release reads version {FORMAT_VERSION}")
    # A transfer in text mode changes every line ending. The checksum shows whether changing them back is enough.
    checksum, _, body = data[head.end() :].replace(head[3], b"\n").partition(b"\n")
    if checksum != hashlib.sha256(body).hexdigest().encode():
        cause = "the checksum differs" if head[3] == b"\n" else "its line endings were converted, though it is binary"
        raise FormatError(f"it is damaged or incomplete ({cause})")
    text, _, rest = body.partition(b"\n")
    try:
        return _fill(shape, json.loads(text), rest)
    except (TegulaError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"its contents are malformed ({str(error)[:200]})") from None


_hints = cache(typing.get_type_hints)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _fill(shape: Any, value: Any, rest: bytes) -> Any:
    origin = typing.get_origin(shape)
    parts = typing.get_args(shape)
    if shape is Any:
        return _frozen(value)
    if origin in (types.UnionType, typing.Union):
        for part in parts[:-1]:
            with suppress(TypeError):
                return _fill(part, value, rest)
        return _fill(parts[-1], value, rest)
    if origin is tuple and type(value) is list:
        return tuple(_fill(parts[0], item, rest) for item in value)
    if origin is dict and type(value) is dict:
        return {name: _fill(parts[1], item, rest) for name, item in value.items()}
    if shape is bytes and type(value) is dict:
        start, stop = value["bytes"]
        if not 0 <= start <= stop <= len(rest):
            raise ValueError("bytes lie outside the file")
        return rest[start:stop]
    if isinstance(shape, type) and dataclasses.is_dataclass(shape) and type(value) is dict:
        return shape(**{name: _fill(_hints(shape)[name], item, rest) for name, item in value.items()})
    if type(value) is shape:
        return value
    raise TypeError(f"expected {getattr(shape, '__name__', shape)}, found {type(value).__name__}")


def publish(path: Path, data: bytes) -> None:
    """Writes a file so that no reader ever sees part of it, even if this process is killed."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
