"""How the axes of a grouped product's arrays fit together: for its result, and for sharding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula.errors import DtypeError, ShapeError
from tegula.ir.types import I32
from tegula.library.operators import Axes
from tegula.library.planning.arithmetic import element_named, result_type
from tegula.library.planning.operands import Operand, Result
from tegula.library.planning.plans import check_config
from tegula.library.scales.shapes import check_scales, scaled_dtype, with_scales

GROUPED_MATMUL = "grouped_matmul"
OUTER_PRODUCTS = "grouped_matmul's gradient"


class GroupedOptions(NamedTuple):
    transpose_b: bool = False
    factor: float | None = None  # the product of the scales that are numbers, or None if there are no scales at all
    out_dtype: Any = None
    precision: str | None = None
    config: Any = None


def _check_shapes(a: Operand, b: Operand, ends: Operand, transpose_b: bool) -> None:
    if len(a.shape) != 2:
        raise ShapeError(f"{a} needs two axes: rows and K")
    if len(b.shape) != 3:
        raise ShapeError(f"{b} needs three axes: groups, K and N")
    depth = b.shape[2 if transpose_b else 1]
    if a.shape[1] != depth:
        told = f"The inner sizes, {a.shape[1]} and {depth}, must match."
        raise ShapeError(f"cannot multiply {a} by {b}. {told}")
    if ends.element != I32:
        raise DtypeError(f"{ends} is {ends.element.numpy}, not int32")
    if len(ends.shape) != 1 or ends.shape[0] != b.shape[0]:
        raise ShapeError(f"{ends} needs one value for each of the {b.shape[0]} groups of {b}")


def infer_grouped(inputs: Sequence[Any], outputs: Sequence[Operand], options: GroupedOptions) -> list[Result]:
    a, b, ends, a_scales, b_scales = inputs
    dtype = options.out_dtype if options.factor is None else scaled_dtype(a, (), options.out_dtype)
    element = result_type((a, b), options.precision, None if dtype is None else element_named(dtype))
    _check_shapes(a, b, ends, options.transpose_b)
    check_scales(a_scales, a)
    check_scales(b_scales, b)
    check_config(options.config, ("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M"))
    return [Result((a.shape[0], b.shape[1 if options.transpose_b else 2]), element)]


def infer_outer_products(inputs: Sequence[Any], outputs: Sequence[Operand], options: GroupedOptions) -> list[Result]:
    a, b, ends = inputs
    return [Result((ends.shape[0], a.shape[1], b.shape[1]), a.element)]


def grouped_axes(options: GroupedOptions, shapes: Sequence[Any], result: Any) -> Axes:
    """`ends` counts the rows of the whole, so neither they nor the groups can be cut."""
    matrix = ("n", "k") if options.transpose_b else ("k", "n")
    return with_scales(Axes([(None, "k"), (None, *matrix), ()], (None, "n")), shapes)
