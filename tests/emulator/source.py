"""Rewrites CUDA C++ as host C++. Every line keeps its number, so `#line` still points where it did."""

import re

from tests.emulator import intrinsics
from tests.emulator.errors import EmulatorError
from tests.emulator.inline_asm import translate_asm
from tests.emulator.syntax import STRING, closing, split

_TEXT = rf"{STRING}|'(?:\\.|[^'\\\n])'"
_COMMENTS = re.compile(rf"({_TEXT})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_SPECIAL = re.compile(
    rf"{_TEXT}"
    r"|(?P<asm>\b(?:asm|__asm__)\b\s*(?:volatile\b|__volatile__\b)?\s*\()"
    r"|(?P<dynamic>\bextern\s+__shared__\s+(?P<type>[^;\[]*?)\b(?P<name>\w+)\s*\[\s*\]\s*;)"
    r"|(?P<static>\b__shared__\b)"
    r"|(?P<constant>\b__grid_constant__\b(?:<[^()]*?>|[^,()<])*?)(?=\b\w+\s*[,)])"
)


def translate(source: str, entry: str) -> str:
    source = _COMMENTS.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), source)
    header = f'#include "cuda.h"\n#line 1 "cuda.h"\n{intrinsics.declare(source)}\n#line 1 "kernel.cu"\n'
    return header + _rewrite(source) + _describe(source, entry)


def _rewrite(source: str) -> str:
    pieces, done = [], 0
    while match := _SPECIAL.search(source, done):
        text, end = match[0], match.end()
        if match["asm"]:
            end = closing(source, end - 1) + 1
            text = translate_asm(source[match.end() : end - 1]).replace("\n", " ")
        elif match["dynamic"]:
            element = re.sub(r"\b(__align__|alignas)\s*\(\w+\)", "", match["type"]).strip()
            text = f'extern {element}* const {match["name"]} __asm__("emu_shared");'
        elif match["static"]:
            raise EmulatorError("the emulator has dynamic shared memory only: declare `extern __shared__ char name[];`")
        elif match["constant"]:
            text += "&"
        pieces += [
            source[done : match.start()],
            text,
            "\n" * (source.count("\n", match.start(), end) - text.count("\n")),
        ]
        done = end
    return "".join(pieces) + source[done:]


def _describe(source: str, entry: str) -> str:
    """The `emu::Kernel` that tells the runtime how to call `entry`. The compiler works out the parameters' layout."""
    heads = (head for head in re.split(r"[;{}]", re.sub(_TEXT, "", source)) if "__global__" in head)
    head = next((head for head in heads if re.search(rf"\b{re.escape(entry)}\s*\(", head)), "")
    if not head:
        raise EmulatorError(f"the source has no __global__ function named {entry!r}")

    def attribute(name: str, *defaults: str) -> list[str]:
        match = re.search(rf"\b{name}\s*\(", head)
        given = split(head[match.end() : closing(head, match.end() - 1)], ",") if match else []
        return [*given, *defaults[len(given) :]][: len(defaults)]

    cluster = ", ".join(attribute("__cluster_dims__", "1", "1", "1"))
    limits = ", ".join(attribute("__launch_bounds__", "0", "0") + attribute("__maxnreg__", "0"))
    return (
        f'\n#line 1 "cuda.h"\ntypedef emu::Entry<{entry}> emu_entry;\n'
        'extern "C" __attribute__((visibility("default"))) const emu::Kernel emu_kernel = '
        f"{{emu_entry::run, __ehdr_start, _end, {{{cluster}}}, {limits}, emu_entry::count, emu_entry::layout}};\n"
    )
