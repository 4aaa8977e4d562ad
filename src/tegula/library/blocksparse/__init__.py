"""Products and the softmax of matrices that store only some of their square blocks."""

from collections.abc import Sequence
from typing import Any

from tegula.library.blocksparse import gradients, products, softmaxes
from tegula.library.operators import Axes, Operator, always
from tegula.library.rules import product_rule


def _batch_axes(options: Any, shapes: Sequence[Any], result: Any) -> Axes:
    return Axes(["b"] * len(shapes), "b")


SPARSE_MATMUL = Operator(
    "blocksparse.matmul",
    ("a", "b"),
    products.SparseOptions,
    infer=products.infer_product,
    planner=products.plan_product,
    gradient=gradients.product_gradient,
    bilinear=always,
    tangent=product_rule,
    axes=_batch_axes,
    autocasts=True,
)
SPARSE_SOFTMAX = Operator(
    "blocksparse.softmax",
    ("a",),
    softmaxes.SoftmaxOptions,
    infer=softmaxes.infer_rows,
    planner=softmaxes.plan_softmax,
    gradient=lambda given: given.framework.call(gradients.SLOPE, (*given.results, *given.gradients), given.options),
    saves_results=always,
    # Its Jacobian is symmetric.
    tangent=lambda given: given.framework.call(gradients.SLOPE, (*given.results, *given.tangents), given.options),
    axes=_batch_axes,
)
Operator(
    gradients.SLOPE,
    ("the result", "the gradient"),
    softmaxes.SoftmaxOptions,
    infer=softmaxes.infer_rows,
    planner=softmaxes.plan_slope,
    gradient=gradients.slope_gradient,
)
Operator(
    gradients.ROW_SUMS,
    ("a",),
    softmaxes.SoftmaxOptions,
    infer=softmaxes.infer_rows,
    planner=softmaxes.plan_row_sums,
    gradient=lambda given: given.framework.call(gradients.ROW_SUMS, given.gradients, given.options),
)
