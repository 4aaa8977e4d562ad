"""Checks that an image, a filter and their features fit together, and gives their axes the order that kernels use.

Users order axes as PyTorch does. Kernels take an image as [batch, spatial..., channels], and a filter as a matrix for
each group and tap: [groups, taps..., channels, features].
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tegula.errors import DtypeError, OptionError, ShapeError
from tegula.ir.types import Shape
from tegula.library.operators import Axes
from tegula.library.planning.arithmetic import element_named, result_type
from tegula.library.planning.operands import Operand, Result
from tegula.library.planning.plans import check_config

Roles = tuple[str, str, str]  # "image", "filter" and "features", in the order of an op's two factors and its result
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
    out_dtype: str | None = None  # which only such a call sets


def options_of(*given: Any) -> ConvolutionOptions:
    """Lists become tuples, since plans are looked up by their options."""
    hashable: list[Any] = [tuple(each) if isinstance(each, list) else each for each in given]
    return ConvolutionOptions(*hashable)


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

    @property
    def is_pointwise(self) -> bool:
        """The sizes count too, since with a dilation `output_padding` may lengthen the image under a single tap."""
        return (self.taps, self.stride, self.padding) == (1, 1, 0) and self.size == self.side


class Geometry(NamedTuple):
    batch: int
    groups: int
    channels: int  # of the image, in one group
    features: int  # in one group
    axes: tuple[Axis, ...]

    def shape_of(self, role: str) -> Shape:
        if role == "image":
            return self.batch, self.groups * self.channels, *(axis.size for axis in self.axes)
        if role == "features":
            return self.batch, self.groups * self.features, *(axis.side for axis in self.axes)
        return self.groups * self.features, self.channels, *(axis.taps for axis in self.axes)

    @property
    def is_depthwise(self) -> bool:
        return self.channels == self.features == 1 < self.groups

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def work(self) -> int:
        """Multiply-adds."""
        pixels = self.batch * math.prod(axis.side for axis in self.axes)
        return pixels * self.taps * self.groups * self.channels * self.features


def _integers(name: str, given: Any, rank: int, least: int) -> tuple[int, ...]:
    values = given if isinstance(given, tuple) else (given,)
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        numbers = ()
    if len(numbers) not in (1, rank) or not all(least <= number <= _LARGEST for number in numbers):
        each = f", or one for each of the {rank} spatial axes" if rank > 1 else ""
        raise OptionError(f"{name} must be an integer from {least} to 2^30{each}, not {given!r}")
    return numbers * (rank // len(numbers))


def _described(name: str, shape: Any, like: Operand) -> Operand:
    """Stands in the checks for a result of which the caller gave only the shape."""
    try:  # a framework's symbolic size stays symbolic
        sides = tuple(side if type(side).__name__ == "SymInt" else operator.index(side) for side in shape)
    except TypeError:
        sides = (-1,)
    if any(side < 0 for side in sides):
        raise ShapeError(f"the shape of {name} must be a sequence of sizes, not {shape!r}")
    return like._replace(name=name, shape=sides)


def _of_filter(array: Operand, w: Operand, options: ConvolutionOptions, padding: Any) -> Geometry:
    """All but the sizes of the image and of the features, either of which `array` is."""
    rank = len(array.shape) - 2
    if not 1 <= rank <= 3:
        raise ShapeError(f"{array} needs a batch axis, a channel axis, and one to three spatial axes")
    if len(w.shape) != len(array.shape):
        raise ShapeError(f"{w} needs as many axes as {array}")
    if 0 in w.shape[2:]:
        raise ShapeError(f"{w} has no taps")
    [groups] = _integers("groups", options.groups, 1, 1)
    if w.shape[0] % groups:
        raise ShapeError(f"{w} has {w.shape[0]} filters, which do not divide into {groups} groups")
    strides = _integers("stride", options.stride, rank, 1)
    dilations = _integers("dilation", options.dilation, rank, 1)
    if max(map(operator.mul, strides, dilations)) > _LARGEST:
        raise OptionError(f"the stride {strides} times the dilation {dilations} must not exceed 2^30")
    paddings = _integers("padding", padding, rank, 0)
    axes = tuple(Axis(0, 0, *each) for each in zip(w.shape[2:], strides, paddings, dilations, strict=True))
    return Geometry(array.shape[0], groups, w.shape[1], w.shape[0] // groups, axes)


def _of_image(x: Operand, w: Operand, options: ConvolutionOptions, sides: Shape) -> Geometry:
    """The geometry that an image and a filter give. `sides` overrides those of the features."""
    named = options.padding if type(options.padding) is str else None
    geometry = _of_filter(x, w, options, options.padding if named is None else 0)
    if x.shape[1] != geometry.groups * geometry.channels:
        each = f" in each of {geometry.groups} groups" if geometry.groups > 1 else ""
        raise ShapeError(f"{x} has {x.shape[1]} channels, but {w} takes {w.shape[1]}{each}")
    if named not in (None, "same", "valid"):
        raise OptionError(f"padding must be 'same', 'valid' or integers, not {named!r}")
    axes = []
    for number, (axis, size) in enumerate(zip(geometry.axes, x.shape[2:], strict=True)):
        if named == "same" and axis.stride > 1:
            raise OptionError(f"padding='same' needs a stride of 1, not {options.stride!r}")
        added = axis.extent - 1 if named == "same" else 2 * axis.padding
        if size + added < axis.extent and not sides:
            raise ShapeError(
                f"{w} does not fit in {x}. On spatial axis {number} it spans {axis.extent}, "
                f"and the image has {size + added} with its padding."
            )
        side = sides[number] if sides else (size + added - axis.extent) // axis.stride + 1
        axes.append(axis._replace(size=size, side=side, padding=added // 2))
    return geometry._replace(axes=tuple(axes))


def _of_all(x: Operand, w: Operand, y: Operand, options: ConvolutionOptions) -> Geometry:
    geometry = _of_image(x, w, options, y.shape[2:] if options.derived else ())
    if y.shape != geometry.shape_of("features"):
        raise ShapeError(f"{x} and {w} give a result of shape {geometry.shape_of('features')}, which is not {y}")
    return geometry


def of_conv(x: Operand, w: Operand, options: ConvolutionOptions) -> Geometry:
    return _of_image(x, w, options, options.shape[2:] if options.derived else ())


def of_wgrad(x: Operand, y: Operand, options: ConvolutionOptions) -> Geometry:
    return _of_all(x, _described("the filter", options.shape, x), y, options)


def of_bprop(y: Operand, w: Operand, options: ConvolutionOptions) -> Geometry:
    shape = options.shape
    if isinstance(shape, tuple) and shape and shape[0] is None:  # as in a graph that is built for any batch
        x = _described("the input", (0, *shape[1:]), y)
        return _of_all(x._replace(shape=y.shape[:1] + x.shape[1:]), w, y, options)
    return _of_all(_described("the input", shape, y), w, y, options)


def of_transpose(y: Operand, w: Operand, options: ConvolutionOptions) -> Geometry:
    """The image is the smallest that gives the features, and `output_padding` more."""
    geometry = _of_filter(y, w, options, options.padding)
    if y.shape[1] != w.shape[0]:
        raise ShapeError(f"{y} has {y.shape[1]} channels, but {w} takes {w.shape[0]}")
    extras = _integers("output_padding", options.output_padding, len(geometry.axes), 0)
    axes = []
    for number, (axis, side, extra) in enumerate(zip(geometry.axes, y.shape[2:], extras, strict=True)):
        if extra >= max(axis.stride, axis.dilation):
            limits = f"the stride of {axis.stride} or the dilation of {axis.dilation}"
            raise OptionError(f"an output_padding of {extra} must be less than {limits}")
        size = (side - 1) * axis.stride + axis.extent - 2 * axis.padding + extra
        if size < 1 or side < 1:
            raise ShapeError(f"{y} and {w} leave no result on spatial axis {number}, with padding {axis.padding}")
        axes.append(axis._replace(size=size, side=side))
    return geometry._replace(axes=tuple(axes))


def infer(
    roles: Roles, geometry_of: Callable[..., Geometry], inputs: Sequence[Any], outputs: Sequence[Operand], options: Any
) -> list[Result]:
    """The result has its channels where the first input has them."""
    first, second = inputs[:2]
    bias = inputs[2] if len(inputs) > 2 else None
    shape = geometry_of(first, second, options).shape_of(roles[2])
    wanted = outputs[0].element if outputs else options.out_dtype and element_named(options.out_dtype)
    element = result_type((first, second), options.precision, wanted, bias)
    if bias and bias.shape != (shape[1],):
        raise ShapeError(f"{bias} needs one value for each of the result's {shape[1]} channels")
    if bias and bias.element.is_float and element.is_integer:
        raise DtypeError(f"the result is int32, which cannot take a {bias.element.numpy} bias")
    tile = "BLOCK_M", "BLOCK_N", "BLOCK_K"
    check_config(options.config, (*tile, "SPLIT_K") if roles[2] == "filter" else tile)
    return [Result(shape, element, (0, *range(2, len(shape)), 1) if _has_channels_last(first) else None)]


def _has_channels_last(array: Operand) -> bool:
    spatial = [abs(stride) for side, stride in zip(array.shape[2:], array.strides[2:], strict=True) if side > 1]
    return array.shape[1] > 1 and 0 < abs(array.strides[1]) < min(spatial, default=0)


def batch_axes(roles: Roles, options: ConvolutionOptions, shapes: Sequence[Any], result: Any) -> Axes:
    first, second, given = ("" if role == "filter" else "b" for role in roles)
    if roles[2] == "image" and options.shape:
        options = options._replace(shape=(None, *options.shape[1:]))
    return Axes([first, second, ""][: len(shapes)], given, options)


def for_kernels(geometry: Geometry, x: Operand, w: Operand, y: Operand) -> tuple[Geometry, Operand, Operand, Operand]:
    """Spatial axes on which nothing happens are left out, which widens TMA's limits and saves divisions."""
    kept = [at for at, axis in enumerate(geometry.axes) if (*axis[:3], axis.padding) != (1, 1, 1, 0)] or [0]
    spatial = [at + 2 for at in kept]
    x = x.permuted([0, *spatial, 1])
    y = y.permuted([0, *spatial, 1])
    w = w.permuted([*spatial, 1, 0])
    w = w.viewed((geometry.groups, *w.shape[:-1], geometry.features), (geometry.features * w.strides[-1], *w.strides))
    return geometry._replace(axes=tuple(geometry.axes[at] for at in kept)), x, w, y
