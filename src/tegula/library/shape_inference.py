"""The shapes and types of an op's results, for a graph that has no arrays yet.

A size may be a framework's symbolic integer, or None where it is unknown.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tegula.driver.dlpack import row_major_strides
from tegula.errors import LaunchError
from tegula.ir.types import Scalar
from tegula.library.operators import Operator
from tegula.library.planning.operands import Operand, Result


class ArrayType(NamedTuple):
    shape: tuple[Any, ...]
    element: Scalar
    strides: tuple[Any, ...] | None = None  # in elements; row-major if left out


class _Unknown:
    """A size that passes every check, and of which arithmetic knows nothing. It is not taken for 0 or 1."""

    def _itself(self, *others: Any) -> "_Unknown":
        return self

    def _never(self, *others: Any) -> bool:
        return False

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _itself
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _itself
    __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _never

    def __eq__(self, other: object) -> bool:
        return other is self or other not in (0, 1)

    def __repr__(self) -> str:
        return "None"


_UNKNOWN = _Unknown()


def infer_results(op: Operator, options: Any, inputs: Sequence[ArrayType | None]) -> list[Result]:
    """It raises the op's own errors, as far as the sizes are known."""
    operands: list[Operand | None] = []
    with op.naming_errors():
        for slot, (name, array) in enumerate(zip(op.input_names(options), inputs, strict=True)):
            if array is not None:
                shape: Any = tuple(_UNKNOWN if side is None else side for side in array.shape)
                operands.append(Operand(slot, name, array.element, shape, array.strides or row_major_strides(shape)))
            elif name in op.optional:
                operands.append(None)
            else:
                raise LaunchError(f"{name} is None, not an array")
        results = op.infer(operands, (), options)
    return [x._replace(shape=tuple(None if side is _UNKNOWN else side for side in x.shape)) for x in results]


# For frameworks that ask before every run. Its sizes are integers or None, and `inputs` is a tuple.
cached_results = lru_cache(1024)(infer_results)
