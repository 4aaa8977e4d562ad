"""Finds brackets and separators in C++ and PTX, looking past strings."""

import re

from tests.emulator.errors import EmulatorError

STRING = r'"(?:\\.|[^"\\\n])*"'
_MARKS = re.compile(rf"{STRING}|[()\[\]{{}},:]")


def closing(text: str, opening: int) -> int:
    depth = 0
    for mark in _MARKS.finditer(text, opening):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth == 0:
            return mark.start()
    raise EmulatorError(f"a bracket is never closed in `{text[opening : opening + 60]}`")


def split(text: str, separator: str) -> list[str]:
    """Splits at the commas or colons that are outside all brackets."""
    parts, depth, start = [], 0, 0
    for mark in _MARKS.finditer(text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth == 0 and mark[0] == separator:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text.strip() else []
