"""Builtins that make tiles and rearrange their elements."""

import math
from typing import Any

from tegula.ir.ops import without
from tegula.ir.types import I32, Type
from tegula.language.constants import as_tuple
from tegula.language.context import builder, mistake
from tegula.language.dtypes import dtype
from tegula.language.promotion import fits
from tegula.language.tensors import (
    NUMBERS,
    axis_from,
    common_shape,
    common_type,
    convert,
    element_from,
    filled,
    integer,
    is_pointer,
    shape_from,
    sides,
    spread,
    tensor,
    to_tensor,
)


def _grid(name: str, axis: int) -> tensor:
    if (axis := integer(axis, "the axis")) not in (0, 1, 2):
        raise mistake(f"the grid has axes 0, 1 and 2, not {axis}")
    return tensor(builder().value(name, [], Type(I32), axis=axis))


def program_id(axis: int) -> tensor:
    """This program's index along axis 0, 1 or 2 of the grid, as int32."""
    return _grid("program_id", axis)


def num_programs(axis: int) -> tensor:
    """The size of axis 0, 1 or 2 of the grid, as int32."""
    return _grid("num_programs", axis)


def arange(start: int, end: int) -> tensor:
    """The int32 row `start`, `start + 1`, ... `end - 1`. Both bounds are constants."""
    start = integer(start, "the start of arange")
    end = integer(end, "the end of arange")
    if end <= start:
        raise mistake(f"arange({start}, {end}) is empty", "A tile has at least one element.")
    if not (fits(start, I32) and fits(end - 1, I32)):
        raise mistake(f"arange({start}, {end}) does not fit in int32", "Add the start afterwards, as tl.int64.")
    row = tensor(builder().arange(end - start))
    return row + start if start else row


def full(shape: Any, value: Any, dtype: dtype) -> tensor:
    """A tile of `shape` and `dtype`, with `value` in every element."""
    shape = shape_from(shape)
    element = element_from(dtype)
    if isinstance(value, NUMBERS):
        return tensor(filled(value, element, shape))
    if (value := to_tensor(value)).numel > 1:
        raise mistake(f"a tile is filled with one value, not with {value}", "Use `tl.broadcast_to`.")
    return tensor(convert(reshape(value, ()), element, shape))


def zeros(shape: Any, dtype: dtype) -> tensor:
    """A tile of `shape` and `dtype`, filled with 0."""
    return full(shape, 0, dtype)


def _listed(arguments: tuple[Any, ...], keyword: Any) -> tuple[Any, ...]:
    """Sides and axes may come one by one, as one tuple, or by keyword."""
    arguments = arguments if keyword is None else (keyword,)
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple) else arguments


def broadcast(input: Any, other: Any) -> tuple[tensor, tensor]:
    """Both values, broadcast to their common shape."""
    shape = common_shape(input, other)
    return broadcast_to(input, shape), broadcast_to(other, shape)


def broadcast_to(input: Any, *lengths: Any, shape: Any = None) -> tensor:
    """`input` repeated along its sides of 1, and along new leading axes, to fill the shape."""
    return tensor(spread(to_tensor(input).handle, shape_from(_listed(lengths, shape))))


def reshape(input: Any, *lengths: Any, shape: Any = None, can_reorder: bool = False) -> tensor:
    """The same elements in another shape. Their row-major order is kept, whatever `can_reorder` permits."""
    input = to_tensor(input)
    shape = shape_from(_listed(lengths, shape))
    if math.prod(shape) != input.numel:
        advice = f"It has {input.numel} elements, and the new shape has {math.prod(shape)}."
        raise mistake(f"cannot reshape {input} to {list(shape)}", advice)
    return tensor(builder().reshape(input.handle, shape))


def view(input: Any, *lengths: Any, shape: Any = None) -> tensor:
    """The same as `reshape`."""
    return reshape(input, *lengths, shape=shape)


def ravel(x: Any, can_reorder: bool = False) -> tensor:
    """All elements as one row, in row-major order."""
    return reshape(x, to_tensor(x).numel)


def item(input: Any) -> tensor:
    """The only element of a tile, as a scalar."""
    return reshape(input, ())


def expand_dims(input: Any, axis: Any) -> tensor:
    """`input` with a new axis of 1 at `axis`, or at each of a tuple of them."""
    input = to_tensor(input)
    axes = as_tuple(axis)
    rank = len(input.shape) + len(axes)
    added = {axis_from(each, rank) for each in axes}
    old = iter(input.shape)
    if len(added) < len(axes):
        raise mistake(f"the axes {list(axes)} name one axis twice")
    return reshape(input, tuple(1 if each in added else next(old) for each in range(rank)))


def unsqueeze(x: Any, dim: int) -> tensor:
    """`x` with a new axis of 1 at `dim`."""
    return expand_dims(x, integer(dim, "the axis"))


def squeeze(x: Any, dim: int) -> tensor:
    """`x` without its axis `dim`, which must have one element."""
    x = to_tensor(x)
    axis = axis_from(dim, len(x.shape))
    if x.shape[axis] != 1:
        raise mistake(f"cannot squeeze axis {axis} of {x}", "Only an axis of 1 can be dropped.")
    return reshape(x, without(x.shape, axis))


def permute(input: Any, *axes: Any, dims: Any = None) -> tensor:
    """`input` with its axes in the given order."""
    input = to_tensor(input)
    given = _listed(axes, dims)
    order = [axis_from(axis, len(input.shape)) for axis in given]
    if sorted(order) != list(range(len(input.shape))):
        raise mistake(f"{list(given)} does not name each axis of {input} once")
    return input if order == sorted(order) else tensor(builder().transpose(input.handle, order))


def trans(input: Any, *axes: Any, dims: Any = None) -> tensor:
    """`input` with its last two axes exchanged, or with its axes in the given order."""
    return permute(input, *axes, dims=dims) if axes or dims else to_tensor(input).T


def cat(input: Any, other: Any, can_reorder: bool = False, dim: int = 0) -> tensor:
    """Two tiles end to end along `dim`. Their order is kept, whatever `can_reorder` permits."""
    input = to_tensor(input)
    other = to_tensor(other)
    axis = axis_from(dim, len(input.shape))
    rests = [(len(each.shape), each.shape[:axis], each.shape[axis + 1 :]) for each in (input, other)]
    if rests[0] != rests[1]:
        message = f"cannot concatenate a {sides(input.shape)} tile and a {sides(other.shape)} tile on axis {axis}"
        raise mistake(message, "The other sides must match.")
    element = input.element if is_pointer(input) and input.element == other.element else common_type(input, other)
    return tensor(builder().concat(convert(input, element), convert(other, element), axis))


def join(a: Any, b: Any) -> tensor:
    """Stacks two tiles along a new last axis."""
    a, b = broadcast(a, b)
    return cat(a[..., None], b[..., None], dim=-1)


def split(a: Any) -> tuple[tensor, tensor]:
    """The two halves of a tile whose last side is 2. It undoes `join`."""
    if (a := to_tensor(a)).shape[-1:] != (2,):
        raise mistake(f"cannot split {a}", "The last side must be 2. Reshape the tile, or slice it.")
    return a[..., 0], a[..., 1]
