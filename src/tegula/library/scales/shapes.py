"""How scales fit their operands: for a product's result, and for sharding."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula.errors import DtypeError, ShapeError
from tegula.ir.types import F32, I8
from tegula.library.matmul.shapes import ProductOptions, infer_product, product_axes
from tegula.library.operators import Axes
from tegula.library.planning.arithmetic import element_named
from tegula.library.planning.operands import Operand, Result
from tegula.library.scales.blocks import USUAL_BLOCK, Blocks
from tegula.runtime.arithmetic import cdiv

SCALED_MATMUL = "matmul with scales"
APPLY_SCALES = "applying scales"


class ScaledOptions(NamedTuple):
    factor: float = 1.0  # the product of the scales that are numbers
    activation: str | None = None
    out_dtype: Any = None
    precision: str | None = None
    split_k: Any = None
    config: Any = None

    @property
    def product(self) -> ProductOptions:
        return ProductOptions(False, False, *self[1:])


class ApplicationOptions(NamedTuple):
    blocks: Blocks
    shape: tuple[int, ...]  # of the result, which has zeros where it is larger than x
    dtype: str
    factor: float = 1.0


def split_scales(scale_a: Any, scale_b: Any) -> tuple[Any, Any, float]:
    """The scales that are arrays, or else None, and the product of those that are numbers."""
    factor = 1.0
    arrays = []
    for scale in scale_a, scale_b:
        if isinstance(scale, numbers.Real):
            factor *= float(scale)
        arrays.append(None if isinstance(scale, numbers.Real) else scale)
    return arrays[0], arrays[1], factor


def check_scales(scales: Operand | None, operand: Operand) -> None:
    if scales is None:
        return
    if scales.element != F32:
        raise DtypeError(f"{scales} is {scales.element.numpy}, not float32")
    if len(scales.shape) not in (0, len(operand.shape)):
        raise ShapeError(f"{scales} must be a scalar, or have as many axes as {operand}")
    for side, count in zip(operand.shape, scales.shape, strict=False):
        divides = not side if count == 0 else not side % count and not count > max(side, 1)
        if not divides and count != cdiv(side, USUAL_BLOCK):
            raise ShapeError(
                f"{scales} does not fit {operand}. An axis of {side} needs a number of scales that "
                f"divides it, or {cdiv(side, USUAL_BLOCK)} for blocks of {USUAL_BLOCK}, not {count}."
            )


def scaled_dtype(a: Operand, outputs: Sequence[Operand], out_dtype: Any) -> Any:
    """The `out_dtype` of a product with scales. With them, int8 stands for floats."""
    if out_dtype is None and not outputs:
        return F32.numpy if a.element == I8 else None
    element = outputs[0].element if out_dtype is None else element_named(out_dtype)
    if element.is_integer:
        raise DtypeError(f"scales need a floating result, not {element.numpy}")
    return out_dtype


def infer_scaled(inputs: Sequence[Any], outputs: Sequence[Operand], options: ScaledOptions) -> list[Result]:
    a, b, bias, a_scales, b_scales = inputs
    product = options.product._replace(out_dtype=scaled_dtype(a, outputs, options.out_dtype))
    results = infer_product((a, b, bias), outputs, product)
    check_scales(a_scales, a)
    check_scales(b_scales, b)
    return results


def infer_application(inputs: Sequence[Any], outputs: Sequence[Operand], options: ApplicationOptions) -> list[Result]:
    return [Result(tuple(options.shape), element_named(options.dtype))]


def with_scales(axes: Axes, shapes: Sequence[Any]) -> Axes:
    """The axes of a product whose last two inputs are the scales of its first two. Unequal blocks are never cut."""
    uncut = set()
    scale_names = []
    for names, shape, counts in zip(axes.inputs[:2], shapes[:2], shapes[-2:], strict=True):
        own = list(zip(names, shape, counts or (), strict=False))
        scale_names.append([None if count == 1 else name for name, _, count in own])
        uncut |= {name for name, side, count in own if count and side % count}
    inputs = [[None if name in uncut else name for name in names] for names in (*axes.inputs, *scale_names)]
    return axes._replace(inputs=inputs)


def scaled_axes(options: ScaledOptions, shapes: Sequence[Any], result: Any) -> Axes:
    return with_scales(product_axes(options.product, shapes[:3], result), shapes)
