"""Broadcasts, reshapes, transposes and slices move no data: they only change which element a user asks for."""

import math

from tegula.backends.cuda.layout.indices import ZERO, Point, opaque
from tegula.ir.nodes import Op, Value
from tegula.ir.types import Shape
from tegula.passes.analysis.forms import source_axes
from tegula.passes.analysis.recompute import REARRANGING


def source_point(view: Op, point: Point) -> Point:
    """Where in its source an element of the view lies."""
    if (axes := source_axes(view)) is not None:
        return tuple(point[axis] if axis >= 0 else ZERO for axis in axes)
    if view.name == "reshape":
        return reshaped(point, view.result.shape, view.operands[0].shape)
    indices = []
    for index, start, step, side in zip(point, view["starts"], view["steps"], view.result.shape, strict=True):
        if step > 0:
            indices.append(index * step + start)
        else:
            indices.append(opaque(f"({start} - ({index % side * -step}))", start + 1, index.static) if start else ZERO)
    return tuple(indices)


def reshaped(point: Point, old: Shape, new: Shape) -> Point:
    position = sum((index * math.prod(old[axis + 1 :]) for axis, index in enumerate(point)), ZERO)
    indices = []
    for side in reversed(new):
        position, index = divmod(position, side)
        indices.append(index)
    return tuple(reversed(indices))


def beneath(value: Value) -> tuple[Value, list[int]]:
    """The tile under any transposes and unit sides, and its axis for each of the value's, or -1 for a side of 1."""
    axes = [axis if side > 1 else -1 for axis, side in enumerate(value.shape)]
    while (view := value.made_by("transpose", "reshape")) and (renamed := source_axes(view)) is not None:
        value = view.operands[0]
        axes = [renamed.index(axis) if axis >= 0 else -1 for axis in axes]
    return value, axes


def viewed(value: Value, point: Point) -> tuple[Value, Point]:
    """The tile under all views, and the point in it."""
    while view := value.made_by(*REARRANGING):
        value = view.operands[0]
        point = source_point(view, point)
    return value, point
