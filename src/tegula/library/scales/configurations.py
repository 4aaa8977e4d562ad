"""The tiles of a product with scales."""

import math
from typing import Any

from tegula.errors import OptionError
from tegula.ir.types import F32, F64
from tegula.library.costs.configurations import ranked
from tegula.library.costs.problems import Choice, Problem
from tegula.library.planning.plans import Plan
from tegula.library.scales.blocks import USUAL_BLOCK, Scaling


def choose(plan: Plan, problem: Problem, scaling: Scaling, config: Any, slices: int | None) -> Choice:
    """`plan.choose`, among the tiles that suit the scales."""
    if scaling.kind == "element":  # which are then multiplied in full precision
        problem = problem._replace(element=F64 if problem.element == F64 else F32, tf32=False)
    if scaling.kind != "step":
        return plan.choose(problem, config, slices)
    candidates = []
    for each in ranked(problem._replace(scaled_steps=True), plan.device, slices):
        depth = math.gcd(each.keywords["BLOCK_K"], scaling.depth, USUAL_BLOCK)
        candidates.append(each._replace(keywords=each.keywords | {"BLOCK_K": depth}))
    choice = plan.pick(candidates, config)
    depth = choice.keywords["BLOCK_K"]
    if scaling.depth % depth:
        raise OptionError(f"the config's BLOCK_K, {depth}, must divide the scales' blocks of {scaling.depth}")
    return choice._replace(slices=slices or choice.slices)
