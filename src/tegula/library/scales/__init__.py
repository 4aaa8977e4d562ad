"""Products whose operands have scales, as fp8 and int8 need."""

from tegula.library.operators import Operator
from tegula.library.scales import gradients, planner, shapes

SCALED_MATMUL = Operator(
    shapes.SCALED_MATMUL,
    ("a", "b", "bias", "scale_a", "scale_b"),
    shapes.ScaledOptions,
    infer=shapes.infer_scaled,
    planner=planner.plan_scaled,
    optional=("bias", "scale_a", "scale_b"),
    gradient=gradients.scaled_gradient,
    saves_results=lambda options: options.activation == "relu",
    needs_sizes=True,
    axes=shapes.scaled_axes,
    autocasts=True,
    keeps_type=("scale_a", "scale_b"),
)

Operator(
    shapes.APPLY_SCALES,
    ("x", "the scales"),
    shapes.ApplicationOptions,
    infer=shapes.infer_application,
    planner=planner.plan_application,
    optional=("the scales",),
    gradient=gradients.application_gradient,
    needs_sizes=True,
)
