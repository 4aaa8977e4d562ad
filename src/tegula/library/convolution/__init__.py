"""Convolutions and their gradients, as implicit products.

A convolution ties three arrays together: an image, a filter, and the features that the filter finds in the image. Each
op computes one of them from the other two, so the gradients of each are the other ops.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tegula.library.convolution import geometry, gradients, planners
from tegula.library.operators import Operator, always
from tegula.library.rules import product_rule


def _declare(name: str, inputs: tuple[str, ...], roles: geometry.Roles, geometry_of: Callable[..., Any]) -> Operator:
    return Operator(
        name,
        inputs,
        geometry.ConvolutionOptions,
        infer=partial(geometry.infer, roles, geometry_of),
        planner=partial(planners.plan_convolution, roles, geometry_of),
        optional=("bias",),
        gradient=partial(gradients.convolution_gradient, roles),
        bilinear=always,
        needs_sizes=True,
        tangent=product_rule,
        axes=partial(geometry.batch_axes, roles),
        autocasts=True,
    )


CONV = _declare("conv", ("x", "w", "bias"), ("image", "filter", "features"), geometry.of_conv)
CONV_TRANSPOSE = _declare("conv_transpose", ("x", "w", "bias"), ("features", "filter", "image"), geometry.of_transpose)
CONV_BPROP = _declare("conv_bprop", ("dy", "w", "bias"), ("features", "filter", "image"), geometry.of_bprop)
CONV_WGRAD = _declare("conv_wgrad", ("x", "dy"), ("image", "features", "filter"), geometry.of_wgrad)
