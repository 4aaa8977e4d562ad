"""A generated kernel with all that a launch of it needs, and the arrays that such kernels read."""

from dataclasses import dataclass
from functools import cache

import numpy as np

import tegula.language as tl
from tegula.ir.dtypes import dtype_named

# How large a whole number each type may hold.
LIMITS = {"int8": 127, "int16": 2**14, "int32": 2**30, "int64": 2**40}
LIMITS |= {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**40}
FP8_LIMITS = {"float8e4nv": 16, "float8e5": 8}
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

INPUT_SIZE = 1 << 19
INPUT_BOUND = 4
CENTRE = 1 << 17  # of an input, from where offsets of either sign stay inside it
EXTREMES_SIZE = 1 << 10
MOST_TRIPS = 6  # of any one loop


@dataclass(frozen=True)
class Case:
    """An array's name gives its role and its type: `in_float32` holds small whole numbers, `extreme_int64` holds
    integers of every size, and `out_int32` and `scratch_int32` are written."""

    source: str
    programs: int
    arrays: tuple[str, ...]
    numbers: dict[str, int]
    options: dict[str, int]
    output_size: int

    def __str__(self) -> str:
        return f"{self.source}# {self.programs} programs, {self.numbers}, {self.options}"

    def fresh_arrays(self) -> dict[str, np.ndarray]:
        arrays = {}
        for name in self.arrays:
            role, dtype = name.split("_")
            if is_written(name):
                arrays[name] = np.ones(self.output_size, numpy_type(dtype))
            else:
                arrays[name] = small_numbers(dtype) if role == "in" else extremes(dtype)
        return arrays


def is_written(array: str) -> bool:
    return array.startswith(("out_", "scratch_"))


def numpy_type(dtype: str) -> np.dtype:
    return dtype_named(getattr(tl, dtype).element.numpy)


def limits_of(dtype: str) -> tuple[int, int]:
    return getattr(tl, dtype).element.limits


def bits_of(dtype: str) -> int:
    return getattr(tl, dtype).element.bits


def wrap(number: int, dtype: str) -> int:
    return getattr(tl, dtype).element.wrap(number)


@cache
def small_numbers(dtype: str) -> np.ndarray:
    rng = np.random.default_rng(list(dtype.encode()))
    return rng.integers(-INPUT_BOUND, INPUT_BOUND + 1, INPUT_SIZE, np.int8).astype(numpy_type(dtype))


@cache
def extremes(dtype: str) -> np.ndarray:
    """Half lie near zero or near a limit, of this type or a narrower one. The others lie anywhere."""
    rng = np.random.default_rng(list(dtype.encode()))
    anywhere = rng.integers(0, 2**64, EXTREMES_SIZE, np.uint64)
    edges = np.array([0, 2**31, 2**32, *[2 ** (bits_of(dtype) - 1)] * 3], np.uint64)
    near = rng.choice(edges, EXTREMES_SIZE) + rng.integers(-40, 40, EXTREMES_SIZE).astype(np.uint64)
    return np.where(rng.random(EXTREMES_SIZE) < 0.5, near, anywhere).astype(dtype)
