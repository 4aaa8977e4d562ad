"""Pieces of the gradient and tangent rules that several ops share."""

from collections.abc import Sequence
from typing import Any

from tegula.library.operators import Forward


def type_name(array: Any) -> str:
    return str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")


def working_type(operand: Any) -> str:
    """The type in which gradients are multiplied. fp8 is too coarse for them, and bf16 holds all its values."""
    return "bfloat16" if "float8" in type_name(operand) else type_name(operand)


def wide_type(*arrays: Any) -> str:
    return "float64" if "float64" in map(type_name, arrays) else "float32"


def derived_config(config: Any) -> str | None:
    """The `config` for the calls that a rule makes. A given Config was chosen for another shape."""
    return "tune" if config == "tune" else None


def total(terms: Sequence[Any]) -> Any:
    return sum(terms[1:], terms[0]) if terms else None


def product_rule(given: Forward) -> list[Any]:
    """The tangent of `op(x, y, bias)` is `op(dx, y, dbias) + op(x, dy)`, if the op is linear in each of x and y."""
    x, y = given.inputs[:2]
    dx, dy, *bias = given.tangents
    pairs = [pair for pair in [(dx, y), (x, dy)] if pair[0] is not None and pair[1] is not None]
    if not pairs:  # only the bias moves, and a product of zeros spreads its tangent over the result
        pairs = [(given.framework.full(x.shape, 0, x), given.framework.full(y.shape, 0, y))]
    terms = given.framework.call(given.name, (*pairs[0], *bias), given.options)
    for pair in pairs[1:]:
        terms += given.framework.call(given.name, pair, given.options)
    return [total(terms)]
