"""Convolutions and their gradients, as implicit products.

A convolution ties three arrays together: an image, a filter, and the features that the filter finds in the image. Each
op computes one of them from the other two, so the gradients of each are the other ops.

geometry    the options, the shape checks, and the arrays' axes in the kernels' order
packing     the copies that make an operand quick to read
planners    tiles, phases and slices
kernels     the kernels
"""

from typing import Any

from tegula.library.convolution import planners
from tegula.library.convolution.geometry import options_of
from tegula.library.planning.calls import Op, call

CONV = Op("conv", planners.plan_features, lambda _: ("x", "w", "bias"), optional=["bias"])
CONV_TRANSPOSE = Op("conv_transpose", planners.plan_transposed, CONV.names, CONV.optional)
CONV_BPROP = Op("conv_bprop", planners.plan_image, lambda _: ("dy", "w", "bias"), CONV.optional)
CONV_WGRAD = Op("conv_wgrad", planners.plan_filter, lambda _: ("x", "dy"))


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
    config: Any = None,
) -> Any:
    """Slides w [K, C / groups, taps...] over x [N, C, sizes...], in one to three dimensions, as PyTorch does.

    The arrays may have any strides, and the result has its channels last in memory if x does. `stride`, `padding` and
    `dilation` are an integer, or one for each axis. `padding` may also be "same" or "valid".
    """
    return call(CONV, (x, w, bias), options_of(stride, padding, dilation, groups, precision, config))[0]


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    *,
    precision: str | None = None,
    config: Any = None,
) -> Any:
    """Upsamples x [N, K, sides...] through w [K, C / groups, taps...]. `output_padding` lengthens the far ends."""
    options = options_of(stride, padding, dilation, groups, precision, config, output_padding)
    return call(CONV_TRANSPOSE, (x, w, bias), options)[0]


def conv_bprop(
    dy: Any,
    w: Any,
    input_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
    config: Any = None,
) -> Any:
    """The gradient of `conv` for its x, of `input_shape`, given the gradient dy of its result."""
    options = options_of(stride, padding, dilation, groups, precision, config, 0, input_shape)
    return call(CONV_BPROP, (dy, w, None), options)[0]


def conv_wgrad(
    x: Any,
    dy: Any,
    weight_shape: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
    config: Any = None,
) -> Any:
    """The gradient of `conv` for its w, of `weight_shape`, given the gradient dy of its result."""
    options = options_of(stride, padding, dilation, groups, precision, config, 0, weight_shape)
    return call(CONV_WGRAD, (x, dy), options)[0]
