"""A kernel's parameters as the CUDA driver takes them: each scalar's bytes, a tensor map's modes, launch attributes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tegula.backends.artifact import Argument, CudaLaunch, TensorMap
from tegula.errors import LaunchError
from tegula.ir.dtypes import dtype_named
from tegula.ir.types import SCALARS, Scalar, element_named

TENSOR_MAP_BYTES = 128

# CUtensorMapDataType. TMA only moves bytes, so the types that it lacks travel as unsigned integers of their size.
_MAP_TYPES = {"i32": 3, "i64": 5, "f16": 6, "f32": 7, "f64": 8, "bf16": 9, "tf32": 11}
_MAP_TYPES_BY_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128_BYTES = 2
_COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6  # CUlaunchAttributeID


def launch_attributes(resources: CudaLaunch) -> list[int]:
    """The driver's numbers for the attributes that a launch sets to 1."""
    wanted = {_COOPERATIVE: resources.cooperative, _PROGRAMMATIC_STREAM_SERIALIZATION: resources.early}
    return [attribute for attribute, is_set in wanted.items() if is_set]


def tensor_map_modes(tensor_map: TensorMap) -> tuple[int, int, int, int]:
    """The driver's numbers for the element type, the swizzle, the L2 promotion and the fill."""
    element = _MAP_TYPES.get(tensor_map.element) or _MAP_TYPES_BY_SIZE[SCALARS[tensor_map.element].size]
    return element, _SWIZZLES[tensor_map.swizzle], _L2_PROMOTION_128_BYTES, int(tensor_map.fill_nan)


def _bits_of(scalar: Scalar) -> Callable[[float], int]:
    def bits(number: float) -> int:
        with np.errstate(over="ignore"):
            return int(dtype_named(scalar.numpy).type(float(number)).view(f"u{scalar.size}"))

    return bits


# C++ has no type for these without a header, so the kernel takes their bits.
NARROW_FLOATS = {name: _bits_of(scalar) for name, scalar in SCALARS.items() if scalar.is_float and scalar.bits < 32}


def struct_code(type_name: str) -> str:
    element = element_named(type_name)
    if element.is_float and element.bits >= 32:
        return "f" if element.bits == 32 else "d"
    code = {1: "?", 8: "b", 16: "h", 32: "i", 64: "q"}[element.bits]
    return code if element.is_signed else code.upper()


def coerce(argument: Argument, value: Any) -> int | float:
    """The value as `struct` takes it. A float too large for its type becomes infinite; such an integer is refused."""
    element = element_named(argument.type)
    scalar = element if isinstance(element, Scalar) else SCALARS["u64"]
    try:
        if argument.type in NARROW_FLOATS:
            return NARROW_FLOATS[argument.type](value)
        if scalar.is_float:
            return scalar.wrap(float(value))
        if scalar.bits == 1:
            return bool(value)
        if scalar.wrap(operator.index(value)) == value:
            return int(value)
    except (OverflowError, TypeError, ValueError):
        pass
    raise LaunchError(f"argument {argument.name!r} was compiled as {argument.type}, which cannot hold {value!r}")
