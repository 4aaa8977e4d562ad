"""What the CUDA driver is told about a kernel, as data. Python's launcher and an exported library both work from it."""

from dataclasses import dataclass

from tegula.backends.artifact import CudaLaunch, TensorMap
from tegula.ir.recipes import Recipe
from tegula.ir.types import SCALARS

TENSOR_MAP_BYTES = 128
_PORTABLE_CLUSTER = 8

# CUlaunchAttributeID
_COOPERATIVE = 2
_PROGRAMMATIC_STREAM_SERIALIZATION = 6

# CUfunction_attribute
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PREFERRED_SHARED_MEMORY_CARVEOUT = 9
_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14

# CUtensorMapDataType. TMA only moves bytes, so the types that it lacks travel as unsigned integers of their size.
_MAP_TYPES = {"i32": 3, "i64": 5, "f16": 6, "f32": 7, "f64": 8, "bf16": 9, "tf32": 11}
_MAP_TYPES_BY_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE = 0
_L2_PROMOTION_128_BYTES = 2


def launch_attributes(resources: CudaLaunch) -> dict[int, int]:
    """The values that each launch sets, by the driver's numbers for them."""
    values = {_COOPERATIVE: resources.cooperative, _PROGRAMMATIC_STREAM_SERIALIZATION: resources.early}
    return {attribute: int(value) for attribute, value in values.items() if value}


def function_attributes(resources: CudaLaunch) -> dict[int, int]:
    """The values that are set once, when the function is loaded."""
    values = {_MAX_DYNAMIC_SHARED_SIZE_BYTES: resources.shared_bytes}
    if resources.shared_percent is not None:
        values[_PREFERRED_SHARED_MEMORY_CARVEOUT] = resources.shared_percent
    if resources.cluster > _PORTABLE_CLUSTER:
        values[_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
    return values


@dataclass(frozen=True)
class Integers:
    """An argument that is a C array."""

    bits: int
    items: tuple[Recipe, ...]


def encoding(tensor_map: TensorMap) -> tuple[str, list[Recipe | Integers]]:
    """The driver's function that encodes a tensor map, and its arguments after the first, which takes the result."""
    rank = len(tensor_map.shape)
    element = _MAP_TYPES.get(tensor_map.element) or _MAP_TYPES_BY_SIZE[SCALARS[tensor_map.element].size]
    strides = Integers(64, (*tensor_map.strides, 0))  # never empty, as C demands
    array = element, rank, tensor_map.base, Integers(64, tensor_map.shape), strides
    modes = _NO_INTERLEAVE, _SWIZZLES[tensor_map.swizzle], _L2_PROMOTION_128_BYTES, int(tensor_map.fill_nan)
    if not tensor_map.window:
        return "cuTensorMapEncodeTiled", [*array, Integers(32, tensor_map.box), Integers(32, (1,) * rank), *modes]
    axes = rank - 2
    lower = Integers(32, tensor_map.window[:axes])
    upper = Integers(32, tensor_map.window[axes : 2 * axes])
    steps = Integers(32, (1, *tensor_map.window[2 * axes :], 1))
    return "cuTensorMapEncodeIm2col", [*array, lower, upper, *tensor_map.box, steps, *modes]
