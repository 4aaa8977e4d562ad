"""Arithmetic and conversions with the IR's meaning, where NumPy's own differs."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from tegula.backends.interpreter.values import Array, bits_of, dtype_of
from tegula.ir.types import I1, Scalar

Binary = Callable[[Array, Array], Array]

COMPARISONS: dict[str, Binary] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _lesser(choose: Binary) -> Binary:
    return lambda left, right: np.where(left == right, np.where(np.signbit(left), left, right), choose(left, right))


def _greater(choose: Binary) -> Binary:
    return lambda left, right: np.where(left == right, np.where(np.signbit(left), right, left), choose(left, right))


_SHARED: dict[str, Binary] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "rem": np.fmod}
# NumPy leaves the order of the two zeros open. The hardware puts -0.0 first.
_FLOAT: dict[str, Binary] = _SHARED | {"div": np.divide, "min": _lesser(np.fmin), "max": _greater(np.fmax)}
_PROPAGATING = {"min": _lesser(np.minimum), "max": _greater(np.maximum)}
_INTEGER: dict[str, Binary] = _SHARED | {
    "div": lambda left, right: (left - np.fmod(left, right)) // right,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,  # NumPy too shifts every bit out when the count is outside the width
    "shr": np.right_shift,
}


def binary(name: str, element: Scalar, propagate_nan: bool = False) -> Binary:
    if element.is_integer:
        apply = _INTEGER[name]
        if element == I1:
            return lambda left, right: apply(left.astype(np.uint8), right.astype(np.uint8)) & 1 != 0
        return apply
    apply = (_PROPAGATING if propagate_nan else _FLOAT)[name]
    if element.bits < 32:
        return lambda left, right: _narrow(apply(left.astype(np.float32), right.astype(np.float32)), element)
    return apply


def widened(tile: Array, element: Scalar) -> Array:
    """The same numbers, in a type that NumPy computes with."""
    return tile.astype(np.float32) if element.is_float and element.bits < 32 else tile


def convert(tile: Array, source: Scalar, target: Scalar, rounding: str = "nearest") -> Array:
    """The `cast` op, which rounds once."""
    tile = widened(tile, source)
    if target == I1:
        return tile != 0
    if target.is_integer:
        return _truncate(tile, target) if source.is_float else tile.astype(dtype_of(target))
    nearest = _narrow(_as_odd_float32(tile), target) if target.bits < 32 else tile.astype(dtype_of(target))
    if rounding == "nearest" or source.is_integer:
        return nearest
    # Floats of one sign are ordered as their bits are, up to and including infinity.
    too_far = np.abs(widened(nearest, target)) > np.abs(tile)
    return np.asarray(bits_of(nearest) - too_far).view(nearest.dtype)


def _as_odd_float32(tile: Array) -> Array:
    """Rounds towards zero, and sets the last bit if any was lost. To round that further is to round once."""
    if tile.dtype == np.float32:
        return tile
    if tile.dtype.kind in "iu" and tile.dtype.itemsize == 8:
        sticky = np.where(tile & 0x7FF, tile >> 11 << 11 | 0x800, tile)
        tile = np.where(np.abs(tile.astype(np.float64)) < 2.0**53, tile, sticky)
    double = tile.astype(np.float64)
    nearest = double.astype(np.float32)
    truncated = bits_of(nearest) - (np.abs(nearest) > np.abs(double))
    return np.asarray(truncated | (nearest != double)).view(np.float32)


def _narrow(tile: Array, target: Scalar) -> Array:
    if target.bits == 8:
        largest = float(ml_dtypes.finfo(dtype_of(target)).max)
        tile = np.clip(tile, -largest, largest)
    return np.asarray(tile).astype(dtype_of(target))


def _truncate(tile: Array, target: Scalar) -> Array:
    low, high = (dtype_of(target).type(limit) for limit in target.limits)
    tile = tile.astype(np.float64)
    under = tile <= float(low)
    over = tile >= float(high)
    inside = np.where(under | over | np.isnan(tile), 0, tile).astype(dtype_of(target))
    return np.where(under, low, np.where(over, high, inside))
