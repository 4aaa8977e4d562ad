"""Checks that an image, a filter and their features fit together, and gives their axes the order that kernels use.

Users order axes as PyTorch does. Kernels take an image as [batch, spatial..., channels], and a filter as a matrix for
each group and tap: [groups, taps..., channels, features].
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula.errors import ShapeError
from tegula.ir.types import Shape
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import OptionError

_LARGEST = 1 << 30  # of a stride, a padding or a dilation


class ConvolutionOptions(NamedTuple):
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    precision: str | None = None
    config: Any = None
    output_padding: Any = 0
    shape: Any = None  # of the result
    derived: bool = False  # whether a gradient rule made the call, from shapes that are known to be right


def options_of(*given: Any) -> tuple[Any, ...]:
    """Lists become tuples, since plans are looked up by their options."""
    return tuple([tuple(each) if isinstance(each, list) else each for each in given])


class Axis(NamedTuple):
    """Position i of the features reads the image at `i * stride - padding + tap * dilation`."""

    size: int  # of the image
    side: int  # of the features
    taps: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1


class Geometry(NamedTuple):
    batch: int
    groups: int
    channels: int  # of the image, in one group
    features: int  # in one group
    axes: tuple[Axis, ...]

    @property
    def image_shape(self) -> Shape:
        return self.batch, self.groups * self.channels, *(axis.size for axis in self.axes)

    @property
    def features_shape(self) -> Shape:
        return self.batch, self.groups * self.features, *(axis.side for axis in self.axes)

    @property
    def filter_shape(self) -> Shape:
        return self.groups * self.features, self.channels, *(axis.taps for axis in self.axes)

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(axis.side for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def work(self) -> int:
        """Multiply-adds."""
        return self.pixels * self.taps * self.groups * self.channels * self.features


def _integers(op: str, name: str, given: Any, rank: int, least: int) -> tuple[int, ...]:
    values = given if isinstance(given, tuple) else (given,)
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        numbers = ()
    if len(numbers) not in (1, rank) or not all(least <= number <= _LARGEST for number in numbers):
        each = f", or one for each of the {rank} spatial axes" * (rank > 1)
        raise OptionError(f"{op}: {name} must be an integer from {least} to 2^30{each}, not {given!r}")
    return numbers * (rank // len(numbers))


def described(op: str, name: str, shape: Any, like: Operand) -> Operand:
    """Stands in the checks for a result of which the caller gave only the shape."""
    try:  # a framework's symbolic size stays symbolic
        sides = tuple(side if type(side).__name__ == "SymInt" else operator.index(side) for side in shape)
    except TypeError:
        sides = (-1,)
    if any(side < 0 for side in sides):
        raise ShapeError(f"{op}: the shape of {name} must be a sequence of sizes, not {shape!r}")
    return like._replace(name=name, shape=sides)


def _checked_groups(op: str, options: ConvolutionOptions, array: Operand, w: Operand) -> int:
    if not 3 <= len(array.shape) <= 5:
        raise ShapeError(f"{op}: {array} needs a batch axis, a channel axis, and one to three spatial axes")
    if len(w.shape) != len(array.shape):
        raise ShapeError(f"{op}: {w} needs as many axes as {array}")
    if 0 in w.shape[2:]:
        raise ShapeError(f"{op}: {w} has no taps")
    [groups] = _integers(op, "groups", options.groups, 1, 1)
    if w.shape[0] % groups:
        raise ShapeError(f"{op}: {w} has {w.shape[0]} filters, which do not divide into {groups} groups")
    return groups


def _steps(op: str, options: ConvolutionOptions, rank: int) -> tuple[Sequence[int], Sequence[int]]:
    strides, dilations = (_integers(op, name, getattr(options, name), rank, 1) for name in ("stride", "dilation"))
    if max(map(operator.mul, strides, dilations)) > _LARGEST:
        raise OptionError(f"{op}: the stride {strides} times the dilation {dilations} must not exceed 2^30")
    return strides, dilations


def of_image(op: str, options: ConvolutionOptions, x: Operand, w: Operand, sides: Shape = ()) -> Geometry:
    """The geometry that an image and a filter give. `sides` overrides those of the features."""
    groups, rank = _checked_groups(op, options, x, w), len(x.shape) - 2
    if x.shape[1] != groups * w.shape[1]:
        each = f" in each of {groups} groups" * (groups > 1)
        raise ShapeError(f"{op}: {x} has {x.shape[1]} channels, but {w} takes {w.shape[1]}{each}")
    (strides, dilations), named = _steps(op, options, rank), options.padding if type(options.padding) is str else None
    if named not in (None, "same", "valid"):
        raise OptionError(f"{op}: padding must be 'same', 'valid' or integers, not {named!r}")
    if named == "same" and max(strides) > 1:
        raise OptionError(f"{op}: padding='same' needs a stride of 1, not {options.stride!r}")
    paddings, axes = _integers(op, "padding", 0 if named else options.padding, rank, 0), []
    for number, (size, *rest) in enumerate(zip(x.shape[2:], w.shape[2:], strides, paddings, dilations, strict=True)):
        axis = Axis(size, 0, *rest)
        added = axis.extent - 1 if named == "same" else 2 * axis.padding
        if size + added < axis.extent and not sides:
            raise ShapeError(
                f"{op}: {w} does not fit in {x}. On spatial axis {number} it spans {axis.extent}, "
                f"and the image has {size + added} with its padding."
            )
        side = sides[number] if sides else (size + added - axis.extent) // axis.stride + 1
        axes.append(axis._replace(side=side, padding=added // 2))
    return Geometry(x.shape[0], groups, w.shape[1], w.shape[0] // groups, tuple(axes))


def of_all(op: str, options: ConvolutionOptions, x: Operand, w: Operand, y: Operand) -> Geometry:
    geometry = of_image(op, options, x, w, y.shape[2:] if options.derived else ())
    if y.shape != geometry.features_shape:
        raise ShapeError(f"{op}: {x} and {w} give a result of shape {geometry.features_shape}, which is not {y}")
    return geometry


def of_features(op: str, options: ConvolutionOptions, y: Operand, w: Operand) -> Geometry:
    """The geometry of a transposed convolution, whose image is the smallest that gives the features, or a bit more."""
    groups, rank = _checked_groups(op, options, y, w), len(y.shape) - 2
    if y.shape[1] != w.shape[0]:
        raise ShapeError(f"{op}: {y} has {y.shape[1]} channels, but {w} takes {w.shape[0]}")
    (strides, dilations), paddings = _steps(op, options, rank), _integers(op, "padding", options.padding, rank, 0)
    extras, axes = _integers(op, "output_padding", options.output_padding, rank, 0), []
    for number, parts in enumerate(zip(y.shape[2:], w.shape[2:], strides, paddings, dilations, strict=True)):
        axis, extra = Axis(0, *parts), extras[number]
        if extra >= max(axis.stride, axis.dilation):
            limits = f"the stride of {axis.stride} or the dilation of {axis.dilation}"
            raise OptionError(f"{op}: an output_padding of {extra} must be less than {limits}")
        size = (axis.side - 1) * axis.stride + axis.extent - 2 * axis.padding + extra
        if size < 1 or axis.side < 1:
            raise ShapeError(f"{op}: {y} and {w} leave no result on spatial axis {number}, with padding {axis.padding}")
        axes.append(axis._replace(size=size))
    return Geometry(y.shape[0], groups, w.shape[1], w.shape[0] // groups, tuple(axes))


def has_channels_last(array: Operand) -> bool:
    spatial = [abs(stride) for side, stride in zip(array.shape[2:], array.strides[2:], strict=True) if side > 1]
    return array.shape[1] > 1 and 0 < abs(array.strides[1]) < min(spatial, default=0)


def _permuted(array: Operand, order: Sequence[int]) -> Operand:
    return array.viewed(*([each[axis] for axis in order] for each in array.layout))


def for_kernels(geometry: Geometry, x: Operand, w: Operand, y: Operand) -> tuple[Geometry, Operand, Operand, Operand]:
    """Spatial axes on which nothing happens are left out, which widens TMA's limits and saves divisions."""
    kept = [at for at, axis in enumerate(geometry.axes) if (*axis[:3], axis.padding) != (1, 1, 1, 0)] or [0]
    spatial = [at + 2 for at in kept]
    x, y, w = _permuted(x, [0, *spatial, 1]), _permuted(y, [0, *spatial, 1]), _permuted(w, [*spatial, 1, 0])
    w = w.viewed((geometry.groups, *w.shape[:-1], geometry.features), (geometry.features * w.strides[-1], *w.strides))
    return geometry._replace(axes=tuple(geometry.axes[at] for at in kept)), x, w, y
