"""Grouped products, in which each run of a's rows has a matrix of its own, as a mixture of experts needs."""

from tegula.library.grouped import gradients, planner, shapes
from tegula.library.operators import Operator

GROUPED_MATMUL = Operator(
    shapes.GROUPED_MATMUL,
    ("a", "b", "ends", "scale_a", "scale_b"),
    shapes.GroupedOptions,
    infer=shapes.infer_grouped,
    planner=planner.plan_grouped,
    optional=("scale_a", "scale_b"),
    gradient=gradients.grouped_gradient,
    bilinear=lambda options: options.factor is None,
    needs_sizes=True,
    axes=shapes.grouped_axes,
    autocasts=True,
    keeps_type=("scale_a", "scale_b"),
)

Operator(
    shapes.OUTER_PRODUCTS,
    ("a", "the gradient", "ends"),
    shapes.GroupedOptions,
    infer=shapes.infer_outer_products,
    planner=planner.plan_outer_products,
    gradient=gradients.outer_products_gradient,
)
