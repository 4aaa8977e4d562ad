"""The types of values: an element type and a shape. A scalar is a tile of shape ()."""

import math
import struct
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Number: TypeAlias = int | float


def _to_odd(exact: Number, nearest: float, code: str) -> float:
    """Of the two floats around a number, the one whose last bit is set. It is no tie of a narrower type, and lies on
    the number's side of each, so rounding it again gives what rounding the number would. `code` is `struct`'s."""
    bits = int.from_bytes(struct.pack(f"<{code}", nearest), "little")
    if nearest == exact or bits & 1 or not math.isfinite(nearest):
        return nearest
    bits += 1 if abs(exact) > abs(nearest) else -1
    return float(struct.unpack(f"<{code}", bits.to_bytes(struct.calcsize(code), "little"))[0])


@dataclass(frozen=True)
class Scalar:
    name: str  # which alone is compared, since the passes compare types all the time
    kind: Literal["signed", "unsigned", "float"] = field(compare=False)
    bits: int = field(compare=False)
    numpy: str = field(compare=False)  # the dtype's name in NumPy or ml_dtypes

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind != "float"

    @property
    def is_signed(self) -> bool:
        return self.kind == "signed"

    @property
    def size(self) -> int:
        """Bytes in memory, where an i1 takes a whole one."""
        return max(self.bits // 8, 1)

    @property
    def limits(self) -> tuple[int, int]:
        """An integer type's least and greatest values."""
        low = -(1 << self.bits - 1) if self.is_signed else 0
        return low, low + (1 << self.bits) - 1

    def wrap(self, number: Number) -> Number:
        """The number as a constant of this type holds it. Floats under 32 bits are rounded further by back ends."""
        if self.is_integer:
            low = self.limits[0]
            return (int(number) - low) % (1 << self.bits) + low
        if self.bits == 64:
            return float(number)
        double = _to_odd(number, float(number), "d")
        try:
            single = float(struct.unpack("=f", struct.pack("=f", double))[0])
        except OverflowError:
            return math.copysign(math.inf, number)
        return single if self.bits == 32 else _to_odd(double, single, "f")

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Pointer:
    """A 64-bit address in the device's global memory."""

    pointee: Scalar

    bits = 64
    size = 8
    is_float = is_integer = is_signed = False

    @property
    def name(self) -> str:
        return f"*{self.pointee}"

    def __str__(self) -> str:
        return self.name


Element: TypeAlias = Scalar | Pointer

I1 = Scalar("i1", "unsigned", 1, "bool")
I8, I16, I32, I64 = (Scalar(f"i{bits}", "signed", bits, f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Scalar(f"u{bits}", "unsigned", bits, f"uint{bits}") for bits in (8, 16, 32, 64))
F8E4 = Scalar("f8e4", "float", 8, "float8_e4m3fn")
F8E5 = Scalar("f8e5", "float", 8, "float8_e5m2")
BF16 = Scalar("bf16", "float", 16, "bfloat16")
F16, F32, F64 = (Scalar(f"f{bits}", "float", bits, f"float{bits}") for bits in (16, 32, 64))
SCALARS = {each.name: each for each in (I1, I8, I16, I32, I64, U8, U16, U32, U64, F8E4, F8E5, BF16, F16, F32, F64)}

MOST_ELEMENTS = 1 << 20


def element_named(name: str) -> Element:
    """The element type that prints as `name`. Raises KeyError if there is none."""
    return Pointer(SCALARS[name[1:]]) if name.startswith("*") else SCALARS[name]


@dataclass(frozen=True)
class Type:
    element: Element
    shape: Shape = ()

    def __str__(self) -> str:
        return f"{self.element}[{'x'.join(map(str, self.shape))}]" if self.shape else str(self.element)
