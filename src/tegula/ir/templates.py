"""What the template of a `print` op prints. It is a printf format with one conversion for each operand.

A tile's conversion is applied to each element, and NumPy lays the array out, so `x = %g` may give

    x =
    [[  0 0.5]
     [  1 1.5]]
"""

import math
import re
from typing import NamedTuple

import numpy as np

from tegula.ir.nodes import Op
from tegula.ir.types import Shape

_CONVERSION = re.compile(r"(%%|%[+ ]?#?0?\d{0,2}(?:\.\d{1,2})?[duxXeEfFgG])", re.ASCII)
_MOST_SHOWN = 256  # of a larger tile, only the edges are shown
_LINE_WIDTH = 160  # for 16 placeholders


class Cell(NamedTuple):
    """One number in the text."""

    operand: int
    position: tuple[int, ...]
    conversion: str

    @property
    def is_aligned(self) -> bool:
        """Whether it is padded to the width of its tile's widest number."""
        has_width = any(map(str.isdigit, self.conversion.partition(".")[0]))
        return bool(self.position) and not has_width


def fits(op: Op) -> bool:
    conversions = [each for each in _CONVERSION.findall(op["template"]) if each != "%%"]
    takes_floats = [each[-1] not in "duxX" for each in conversions]
    return takes_floats == [value.element.is_float for value in op.operands]


def pieces(op: Op) -> list[str | Cell]:
    """The literal text and the numbers, in order."""
    result: list[str | Cell] = []
    operands = iter(enumerate(op.operands))
    for place, part in enumerate(_CONVERSION.split(op["template"])):
        if place % 2 == 0 or part == "%%":
            result.append("%" if place % 2 else part)
            continue
        number, value = next(operands)
        if len(value.shape) > 1:  # its rows line up at the left margin
            result[-1] = str(result[-1]).rstrip(" ").removesuffix("\n") + "\n"
        result += _array(number, value.shape, part)
    return result


def _array(operand: int, shape: Shape, conversion: str) -> list[str | Cell]:
    positions = np.arange(math.prod(shape)).reshape(shape)
    text = np.array2string(
        positions, _LINE_WIDTH, threshold=_MOST_SHOWN, edgeitems=3, formatter={"all": "{:08}".format}, legacy=False
    )
    return [
        Cell(operand, tuple(map(int, np.unravel_index(int(part), shape))), conversion) if part.isdigit() else part
        for part in re.split(r"(\d+)", text)
    ]
