"""The tiles of a product with scales."""

import math
from typing import Any

from tegula.errors import OptionError
from tegula.ir.types import F32, F64
from tegula.library.costs.configurations import ranked
from tegula.library.costs.problems import Choice, Problem
from tegula.library.planning.plans import Plan
from tegula.library.scales.blocks import USUAL_BLOCK, Scaling


def _works_in_pieces(choice: Choice, problem: Problem, scaling: Scaling) -> bool:
    """Blocks of 128x256 have no room for a second sum, but Hopper scales fp8 by halves, each with one scale of b."""
    keywords = choice.keywords
    is_wide = (keywords["BLOCK_M"], keywords["BLOCK_N"]) == (128 * keywords.get("num_ctas", 0), 256)
    columns = scaling.b and scaling.b.blocks[-2]
    return is_wide and problem.has_two_sums and not problem.ragged and columns in (None, USUAL_BLOCK)


def choose(plan: Plan, problem: Problem, scaling: Scaling, config: Any, slices: int | None) -> Choice:
    """`plan.choose`, among the tiles that suit the scales."""
    if scaling.kind == "element":  # which are then multiplied in full precision
        problem = problem._replace(element=F64 if problem.element == F64 else F32, tf32=False)
    if scaling.kind != "step":
        return plan.choose(problem, config, slices)
    candidates = []
    in_pieces = [each for each in ranked(problem, plan.device, slices, 1) if _works_in_pieces(each, problem, scaling)]
    for each in in_pieces + ranked(problem._replace(scaled_steps=True), plan.device, slices):
        depth = math.gcd(each.keywords["BLOCK_K"], scaling.depth, USUAL_BLOCK)
        candidates.append(each._replace(keywords=each.keywords | {"BLOCK_K": depth}))
    choice = plan.pick(candidates, config)
    depth = choice.keywords["BLOCK_K"]
    if scaling.depth % depth:
        raise OptionError(f"the config's BLOCK_K, {depth}, must divide the scales' blocks of {scaling.depth}")
    return choice._replace(slices=slices or choice.slices)
