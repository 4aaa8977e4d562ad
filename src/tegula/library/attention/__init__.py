"""Attention, and the ops that give its derivatives."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tegula.errors import LaunchError
from tegula.library.attention import planner, shapes
from tegula.library.operators import Backward, Forward, Operator, always
from tegula.library.rules import derived_config

_GRADIENTS = "attention's gradient"
_TANGENT = "attention's tangent"


def _gradient(given: Backward) -> Sequence[Any]:
    """The second result, lse, never reaches the caller, so it has no gradient."""
    config = derived_config(given.options.config)
    options = given.options._replace(config=config, deterministic=given.framework.is_deterministic())
    return *given.framework.call(_GRADIENTS, (*given.inputs, *given.results, given.gradients[0]), options), None


def _tangent(given: Forward) -> Sequence[Any]:
    framework = given.framework
    pairs = zip(given.inputs[:3], given.tangents, strict=False)
    tangents = [framework.full(x.shape, 0, x) if tangent is None else tangent for x, tangent in pairs]
    return *framework.call(_TANGENT, (*given.inputs, *given.results, *tangents), given.options), None


def _transposed_gradient(given: Backward) -> Sequence[Any]:
    """The gradients are linear in the result's gradient. TensorFlow finds tangents by transposing that map."""
    *primals, _ = given.inputs
    if any(given.wanted[: len(primals)]):
        raise LaunchError("attention has no second derivative")
    [tangent] = given.framework.call(_TANGENT, (*primals, *given.gradients), given.options)
    return *[None] * len(primals), tangent


ATTENTION = Operator(
    "attention",
    ("q", "k", "v", "lengths"),
    shapes.AttentionOptions,
    infer=shapes.infer_attention,
    planner=planner.plan_attention,
    optional=("lengths",),
    outputs=("out", "lse"),
    gradient=_gradient,
    saves_results=always,
    tangent=_tangent,
    axes=shapes.attention_axes,
    batched=partial(shapes.batched_by_sequences, "attention"),
    autocasts=True,
)

Operator(
    _GRADIENTS,
    ("q", "k", "v", "lengths", "the result", "lse", "the result's gradient"),
    shapes.AttentionOptions,
    infer=shapes.infer_gradients,
    planner=planner.plan_gradients,
    optional=("lengths",),
    outputs=("dq", "dk", "dv"),
    gradient=_transposed_gradient,
    batched=partial(shapes.batched_by_sequences, _GRADIENTS),
)
Operator(
    _TANGENT,
    ("q", "k", "v", "lengths", "the result", "lse", "q's tangent", "k's tangent", "v's tangent"),
    shapes.AttentionOptions,
    infer=shapes.infer_tangent,
    planner=planner.plan_tangent,
    optional=("lengths",),
    batched=partial(shapes.batched_by_sequences, _TANGENT),
)
