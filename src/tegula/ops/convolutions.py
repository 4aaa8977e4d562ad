"""Convolutions and their gradients."""

from typing import Any

from tegula.frameworks.dispatch import call
from tegula.library.convolution import CONV, CONV_BPROP, CONV_TRANSPOSE, CONV_WGRAD
from tegula.library.convolution.geometry import options_of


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
