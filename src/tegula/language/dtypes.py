"""The types that kernels name and query. Each wraps the IR's element type as `.element`."""

import math
from collections.abc import Sequence
from enum import Enum
from functools import cache
from typing import Any, ClassVar

from tegula.errors import DtypeError, lacking
from tegula.ir import types
from tegula.ir.types import Element, Pointer, Scalar
from tegula.language.constants import constexpr_function, unwrap

# Kernels compare against these formats of other vendors, so they have names. No value can have them.
_FOREIGN = {name: Scalar(name, "float", 8, "") for name in ("fp8e4b15", "fp8e4b8", "fp8e5b16")}
_ELEMENTS = {
    "int1": types.I1,
    **{each.numpy: each for each in types.SCALARS.values() if each.is_integer and each.bits > 1},
    **{"fp8e4nv": types.F8E4, "fp8e5": types.F8E5, "bf16": types.BF16},
    **{"fp16": types.F16, "fp32": types.F32, "fp64": types.F64},
    **_FOREIGN,
    "void": Scalar("void", "unsigned", 0, ""),
}
_NAMES = {element: name for name, element in _ELEMENTS.items()}
# The bits of the mantissa, and the exponent's bias.
_FORMATS = {"fp8e4nv": (3, 7), "fp8e5": (2, 15), "bf16": (7, 127), "fp16": (10, 15), "fp32": (23, 127)}
_FORMATS |= {"fp64": (52, 1023), "fp8e4b15": (3, 15), "fp8e4b8": (3, 8), "fp8e5b16": (2, 16)}


@lacking("KIND cache_key_part codegen_name kind mangle to_ir")
class dtype:
    """A type of number. Besides the methods below, there is an `is_NAME()` for each name, such as `is_fp16()`."""

    class SIGNEDNESS(Enum):
        SIGNED = 0
        UNSIGNED = 1

    SINT_TYPES: ClassVar[list[str]] = ["int8", "int16", "int32", "int64"]
    UINT_TYPES: ClassVar[list[str]] = ["int1", "uint8", "uint16", "uint32", "uint64"]
    STANDARD_FP_TYPES: ClassVar[list[str]] = ["fp16", "bf16", "fp32", "fp64"]
    FP_TYPES: ClassVar[list[str]] = list(_FORMATS)
    OTHER_TYPES: ClassVar[list[str]] = ["void"]

    element: Element

    def __init__(self, name: str) -> None:
        self.name = unwrap(name)
        if self.name not in _ELEMENTS:
            raise DtypeError(f"there is no type {name!r}. The types are {', '.join(_ELEMENTS)}.")
        self.element = element = _ELEMENTS[self.name]
        self.primitive_bitwidth = element.bits
        self.itemsize = element.bits // 8
        if element.is_float:
            self.fp_mantissa_width, self.exponent_bias = _FORMATS[self.name]
        else:
            self.int_bitwidth = element.bits
            self.int_signedness = dtype.SIGNEDNESS.SIGNED if element.is_signed else dtype.SIGNEDNESS.UNSIGNED

    @staticmethod
    @cache
    def of(element: Element) -> "dtype":
        return pointer_type(dtype.of(element.pointee)) if isinstance(element, Pointer) else dtype(_NAMES[element])

    @staticmethod
    def is_dtype(name: str) -> bool:
        return name in _ELEMENTS

    @property
    def scalar(self) -> "dtype":
        return self

    def is_floating(self) -> bool:
        return self.element.is_float

    def is_standard_floating(self) -> bool:
        return self.element.is_float and self.element.bits > 8

    def is_fp8(self) -> bool:
        return self.element.is_float and self.element.bits == 8

    def is_int(self) -> bool:
        return self.element.is_integer and self.element.bits > 0

    def is_int_signed(self) -> bool:
        return self.element.is_signed

    def is_int_unsigned(self) -> bool:
        return self.is_int() and not self.element.is_signed

    def is_bool(self) -> bool:
        return self.element == types.I1

    def is_ptr(self) -> bool:
        return isinstance(self, pointer_type)

    def is_block(self) -> bool:
        return isinstance(self, block_type)

    def is_const(self) -> bool:
        return False

    def get_int_min_value(self) -> int:
        return _ELEMENTS[self.scalar.name].limits[0]

    def get_int_max_value(self) -> int:
        return _ELEMENTS[self.scalar.name].limits[1]

    def with_element_ty(self, element_ty: "dtype") -> "dtype":
        return element_ty

    def __eq__(self, other: object) -> bool:
        other = unwrap(other)
        return isinstance(other, dtype) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"tl.{self.name.replace('fp', 'float').replace('bf16', 'bfloat16')}"


for _name, _element in _ELEMENTS.items():
    setattr(dtype, f"is_{_name}", lambda self, element=_element: self.element == element)


class pointer_type(dtype):
    """The type of a pointer to numbers of `element_ty`."""

    def __init__(self, element_ty: dtype, address_space: int | str = 1, const: bool = False) -> None:
        self.element_ty = element_ty = unwrap(element_ty)
        if not isinstance(element_ty, dtype) or isinstance(element_ty.element, Pointer):
            raise DtypeError(f"a pointer points to numbers, not to {element_ty!r}. Keep addresses as tl.int64.")
        self.name = f"pointer<{element_ty}>"
        self.element = Pointer(element_ty.element)
        self.address_space = address_space
        self.const = const
        self.primitive_bitwidth = 64
        self.itemsize = 8

    def is_const(self) -> bool:
        return self.const


class block_type(dtype):
    """The type of a tile. It answers queries as its element type does."""

    def __init__(self, element_ty: dtype, shape: Sequence[Any]) -> None:
        vars(self).update(vars(element_ty))
        self.element_ty = element_ty
        self.shape = unwrap(shape)
        self.name = f"<{list(self.shape)}, {element_ty}>"
        self.numel = math.prod(self.shape)
        self.nbytes = self.numel * element_ty.itemsize

    @property
    def scalar(self) -> dtype:
        return self.element_ty

    def get_block_shapes(self) -> tuple[int, ...]:
        return self.shape

    def with_element_ty(self, element_ty: dtype) -> dtype:
        return block_type(element_ty, self.shape)


def _named(*names: str) -> list[dtype]:
    return [dtype.of(_ELEMENTS[name]) for name in names]


void, int1, int8, int16, int32, int64 = _named("void", "int1", "int8", "int16", "int32", "int64")
uint8, uint16, uint32, uint64 = _named("uint8", "uint16", "uint32", "uint64")
float8e4nv, float8e5, bfloat16, float16, float32, float64 = _named("fp8e4nv", "fp8e5", "bf16", "fp16", "fp32", "fp64")
float8e4b15, float8e4b8, float8e5b16 = _named(*_FOREIGN)
pi32_t = dtype.of(Pointer(types.I32))


@constexpr_function
def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    """The integer type of that width and signedness."""
    bits = unwrap(bitwidth)
    return int1 if bits == 1 else dtype.of(dtype(f"{'' if signed else 'u'}int{bits}").element)
