"""Builtins that combine elements of a tile: reductions, scans, gathers and matrix products."""

import math
from typing import Any

from tegula.ir.builder import region_taking
from tegula.ir.ops import effects_of, is_fp8, narrow_depth_within, types_of, without
from tegula.ir.types import BF16, F16, F32, F64, I8, I32, Scalar, Type
from tegula.language.builtins.combiners import Combiner
from tegula.language.builtins.shapes import reshape
from tegula.language.constants import as_tuple
from tegula.language.context import builder, choice, compilation, mistake
from tegula.language.dtypes import dtype, float32
from tegula.language.tensors import axis_from, convert, element_from, filled, number_type, sides, tensor, to_tensor

_PRECISIONS = ("tf32", "ieee", "tf32x3", "bf16x3", "bf16x6")
_UNLIMITED = 1 << 30  # Triton's default for max_num_imprecise_acc on Hopper


def _sources(input: Any) -> list[tensor]:
    sources = [to_tensor(each) for each in as_tuple(input)]
    if len({each.shape for each in sources}) != 1:
        raise mistake(f"tiles that are combined together need one shape, but these are {sources}")
    return sources


def _combiner(sources: list[tensor], combine_fn: Any) -> Combiner:
    elements = [each.element for each in sources]
    emit = builder()
    with emit.inside(region_taking([Type(each) for each in elements] * 2)) as region:
        results = compilation().call(combine_fn, *map(tensor, region.arguments))
        results = [to_tensor(each) for each in as_tuple(results)]
    if [each.handle.type for each in results] != [Type(each) for each in elements]:
        wanted = ", ".join(str(each.dtype) for each in sources)
        raise mistake(f"the combining function must return {wanted}, but it returns {', '.join(map(str, results))}")
    region.results = [each.handle for each in results]
    combiner = Combiner(region)
    needed = set(region.results)
    for op in region.ops[::-1]:  # PyTorch's combiners make a tile just to ask for its type
        if effects_of(op) or needed.intersection(op.results):
            needed.update(op.reads())
        else:
            region.ops.remove(op)
    if any(effects_of(op) or any(value.shape for value in op.results) for op in region.walk()):
        raise mistake("a combining function can only compute on scalars", "It cannot use memory, tiles or `while`.")
    return combiner


def reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    """Folds `axis`, or all axes, with a `jit` function of two scalars that is associative and commutative.

    For a tuple of tiles, the function takes a scalar of each, then another of each, and returns a tuple.
    """
    sources = _sources(input)
    shape = sources[0].shape
    combiner = _combiner(sources, combine_fn)
    axes = range(len(shape)) if axis is None else [axis_from(axis, len(shape))]
    values = combiner.operands([each.handle for each in sources])
    for each in reversed(axes):  # one axis at a time, because flattening a tile first may move its elements
        values = builder().reduce(values, each, combiner.region.copy({}))
    values = combiner.checked(values)
    if keep_dims:
        kept = tuple(1 if each in axes else side for each, side in enumerate(shape))
        values = [builder().reshape(value, kept) for value in values]
    return tuple(map(tensor, values)) if isinstance(input, tuple) else tensor(values[0])


def associative_scan(input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    """The inclusive prefixes along `axis` of a tile or a tuple, under an associative function as for `reduce`."""
    sources = _sources(input)
    axis = axis_from(axis, len(sources[0].shape))
    combiner = _combiner(sources, combine_fn)
    values = combiner.operands([each.handle for each in sources])
    scan = builder().emit("scan", values, types_of(values), [combiner.region], axis=axis, reverse=bool(reverse))
    results = combiner.checked(scan.results)
    return tuple(map(tensor, results)) if isinstance(input, tuple) else tensor(results[0])


def gather(src: Any, index: Any, axis: int) -> tensor:
    """The elements of `src` at `index` along `axis`, as NumPy's `take_along_axis`. Indices are clamped to the axis."""
    src = to_tensor(src)
    index = to_tensor(index)
    axis = axis_from(axis, len(src.shape))
    if not index.element.is_integer:
        raise mistake(f"indices must be integers, not {index.dtype}")
    if len(index.shape) != len(src.shape) or without(index.shape, axis) != without(src.shape, axis):
        advice = f"The shapes may differ only on axis {axis}."
        raise mistake(f"cannot gather from a {sides(src.shape)} tile with {sides(index.shape)} indices", advice)
    return tensor(builder().value("gather", [src.handle, index.handle], Type(src.element, index.shape), axis=axis))


def _sum_type(a: tensor, b: tensor, out_dtype: dtype) -> Scalar:
    element = number_type(a)
    wanted = element_from(out_dtype)
    if element != b.element and not (a.dtype.is_fp8() and b.dtype.is_fp8()):
        raise mistake(f"cannot multiply {a.dtype} by {b.dtype}", "Convert both operands to one type with `.to`.")
    if element == I8:
        return I32
    if not element.is_float:
        raise mistake(f"dot takes floats or int8, not {a.dtype}", "Convert the operands with `.to`.")
    if wanted == BF16 or (element.bits <= 16 and element != BF16 and wanted not in (F16, F32)):
        raise mistake(f"dot cannot sum in {out_dtype}", "Sum in tl.float32, and convert the result.")
    if element == F64:
        return F64
    return F16 if wanted == F16 and element not in (F32, BF16) else F32


def _precision(a: tensor, input_precision: str | None, allow_tf32: bool | None) -> str:
    """The keyword comes first, then the environment, then `allow_tf32`, and last the launch's default."""
    if input_precision is not None and allow_tf32 is not None:
        raise mistake("give input_precision or allow_tf32, not both")
    if input_precision is None and a.element == F32:
        input_precision = compilation().reads.variable("TRITON_F32_DEFAULT") or None
    if input_precision is None and allow_tf32 is not None:
        input_precision = "tf32" if allow_tf32 else "ieee"
    if input_precision is None:
        input_precision = compilation().settings.dot_precision
    return choice("input_precision", str(input_precision).lower(), _PRECISIONS)


def dot(
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: dtype | None = None,
) -> tensor:
    """The matrix product of `input` and `other`, plus `acc`. Leading axes are batches.

    The sum's type is `out_dtype`, or else that of `acc`, or else float32; int8 sums in int32. For float32 operands,
    `input_precision` permits "tf32" (the default), "tf32x3", "bf16x3" or "bf16x6", or demands "ieee".
    """
    a = to_tensor(input)
    b = to_tensor(other)
    cannot = f"cannot multiply a {sides(a.shape)} tile by a {sides(b.shape)} tile"
    if not 2 <= len(a.shape) == len(b.shape):
        raise mistake(cannot, "Both need the same number of axes, two or more.")
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise mistake(cannot, f"The {'batch' if a.shape[-1] == b.shape[-2] else 'inner'} sizes must match.")
    precision = _precision(a, input_precision, allow_tf32)

    if out_dtype is None:
        out_dtype = float32 if acc is None else to_tensor(acc).dtype
    element = _sum_type(a, b, out_dtype)
    shape = (*a.shape[:-1], b.shape[-1])
    acc = tensor(filled(0, element, shape)) if acc is None else to_tensor(acc)
    if acc.handle.type != Type(element, shape):
        message = f"the product is a {sides(shape)} tile of {dtype.of(element)}, but the accumulator is {acc}"
        raise mistake(message, "They must match.")
    if len(shape) > 3:
        a, b, acc = (reshape(each, math.prod(shape[:-2]), *each.shape[-2:]) for each in (a, b, acc))
    precision = precision if a.element == F32 else "ieee"
    narrow_depth = _narrow_depth(a, max_num_imprecise_acc)
    product = builder().dot(a.handle, b.handle, convert(acc, element), precision, narrow_depth)
    return reshape(tensor(product), shape)


def _narrow_depth(a: tensor, most: Any) -> int | None:
    if most is None:
        return None
    if not hasattr(most, "__index__") or isinstance(most, tensor) or most < 0:
        raise mistake(f"max_num_imprecise_acc must be None or a constant integer that is not negative, not {most}")
    is_limited = is_fp8(a.handle) and most < _UNLIMITED
    return narrow_depth_within(min(most, a.shape[-1])) if is_limited else None
