# mypy: ignore-errors
"""The derivatives of `matmul`'s activations, as ops for its rules.

SLOPE(u, x)        = u f'(x)
CURVATURE(u, v, x) = u v f''(x)
"""

from typing import NamedTuple

import tegula.language as tl
from tegula.ir.types import F64
from tegula.library.matmul.kernels import GELU_CUBIC, GELU_LINEAR, gelu_logit, normal_distribution
from tegula.library.planning.copies import as_matrices, launch_by_tiles
from tegula.library.planning.kernels import gather, own_corner, scatter
from tegula.library.planning.plans import Plan
from tegula.runtime.jit import jit

SLOPE = "the activation's gradient"
CURVATURE = "the activation's second derivative"


class ActivationOptions(NamedTuple):
    activation: str


@jit
def normal_density(x):
    return tl.exp(-0.5 * x * x) * 0.3989422804014327


@jit
def gelu_tanh_parts(x):
    """x, the sigmoid s of its logit, 1 - s, and the logit's slope. Past 30 nothing changes, but powers may overflow."""
    x = tl.clamp(x, -30, 30, propagate_nan=tl.PropagateNan.ALL)
    logit = gelu_logit(x)
    return x, tl.sigmoid(logit), tl.sigmoid(-logit), GELU_LINEAR + 3 * GELU_CUBIC * x * x


@jit
def times_slope(factor, x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        factor = tl.where(x <= 0, 0, factor)
    elif ACTIVATION == "gelu":
        factor *= normal_distribution(x) + x * normal_density(x)
    elif ACTIVATION == "gelu_tanh":
        x, rising, falling, steepness = gelu_tanh_parts(x)
        factor *= rising * (1 + x * falling * steepness)
    else:
        factor *= tl.sigmoid(x) * (1 + x * tl.sigmoid(-x))
    return factor


@jit
def times_curvature(factor, x, ACTIVATION: tl.constexpr):
    """The rules leave relu out, since it has no curvature."""
    if ACTIVATION == "gelu":
        density = normal_density(x)
        factor *= 2 * density - x * (x * density)  # x * x alone may overflow
    elif ACTIVATION == "gelu_tanh":
        x, rising, falling, steepness = gelu_tanh_parts(x)
        bend = 6 * GELU_CUBIC * x + steepness * steepness * (falling - rising)
        factor *= rising * falling * (2 * steepness + x * bend)
    else:
        rising = tl.sigmoid(x)
        falling = tl.sigmoid(-x)
        factor *= rising * falling * (2 + x * (falling - rising))
    return factor


@jit
def scale_by_derivative(
    arrays, result, layouts, layout,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SUM: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """`arrays` are one factor for the slope or two for the curvature, and then the activation's input."""
    corner = own_corner(layout[0], ROWS, COLUMNS)
    x = gather(arrays[-1], layouts[-1], corner, ROWS, COLUMNS).to(SUM)
    factor = gather(arrays[0], layouts[0], corner, ROWS, COLUMNS).to(SUM)
    if len(arrays) == 2:
        factor = times_slope(factor, x, ACTIVATION)
    else:
        factor *= gather(arrays[1], layouts[1], corner, ROWS, COLUMNS).to(SUM)
        factor = times_curvature(factor, x, ACTIVATION)
    scatter(result, layout, corner, factor)


def plan_derivative(plan: Plan, options: ActivationOptions) -> None:
    result = as_matrices(plan.results[0])
    arrays = tuple(map(as_matrices, plan.inputs))
    layouts = tuple(array.layout for array in arrays)
    wide = tl.float64 if any(array.element == F64 for array in arrays) else tl.float32
    keywords = {"SUM": wide, "ACTIVATION": options.activation}
    launch_by_tiles(
        plan, scale_by_derivative, result.shape, (8, 256), (arrays, result), layouts, result.layout, **keywords
    )
