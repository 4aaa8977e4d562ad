"""Whether two launches left the same values in their arguments, element by element."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from benchmarks.inductor.results import Difference


def _difference(name: str, expected: Tensor, found: Tensor) -> Difference:
    if not expected.is_floating_point():
        if expected.dtype == torch.bool:
            expected = expected.view(torch.uint8)
            found = found.view(torch.uint8)
        share = (expected != found).sum().item() / expected.numel()
        return Difference(name, share, tolerance=1e-5)  # a tie may fall the other way
    tolerance = 2e-2 if expected.element_size() < 4 else 2e-3
    expected = expected.float()
    found = found.float()
    same = (expected == found) | (expected.isnan() & found.isnan())
    gaps = torch.where(same, 0, (expected - found).abs()).nan_to_num(math.inf, math.inf)
    sizes = expected.nan_to_num(0, 0, 0).abs()
    typical = sizes.double().square().mean().sqrt().float()
    return Difference(name, (gaps / (sizes + typical + 1e-30)).max().item(), tolerance)


def worst_difference(expected: Mapping[str, Any], found: Mapping[str, Any]) -> Difference:
    tensors = [name for name, value in expected.items() if isinstance(value, Tensor) and value.numel()]
    differences = (_difference(name, expected[name], found[name]) for name in tensors)
    return max(differences, key=lambda each: each.error / each.tolerance)
