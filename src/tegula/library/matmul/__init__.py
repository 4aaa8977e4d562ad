"""Dense products: of two arrays, and of two grids of arrays."""

from dataclasses import replace

from tegula.library.matmul import activations, gradients, planner, shapes, tiled
from tegula.library.operators import Operator, like_first_input

MATMUL = Operator(
    "matmul",
    ("a", "b", "bias"),
    shapes.ProductOptions,
    infer=shapes.infer_product,
    planner=planner.plan_product,
    optional=("bias",),
    gradient=gradients.product_gradient,
    saves_results=lambda options: options.activation == "relu",
    bilinear=lambda options: options.activation in (None, "relu"),
    needs_sizes=True,
    tangent=gradients.product_tangent,
    axes=shapes.product_axes,
    batched=shapes.batched_product,
    autocasts=True,
)
DOT = replace(MATMUL, name="dot")

TILED_MATMUL = Operator(
    "tiled_matmul",
    tiled.input_names,
    tiled.TiledOptions,
    infer=tiled.infer_tiled,
    planner=tiled.plan_tiled,
    outputs=tiled.output_names,
    gradient=gradients.tiled_gradient,
    tangent=gradients.tiled_tangent,
    axes=tiled.tiled_axes,
    autocasts=True,
)

Operator(
    activations.SLOPE,
    ("the gradient", "the activation's input"),
    activations.ActivationOptions,
    infer=like_first_input,
    planner=activations.plan_derivative,
    gradient=gradients.slope_gradient,
    tangent=gradients.slope_tangent,
)
# It has no rules, so a third derivative through gelu or silu is an error.
Operator(
    activations.CURVATURE,
    ("u", "v", "the activation's input"),
    activations.ActivationOptions,
    infer=like_first_input,
    planner=activations.plan_derivative,
)
