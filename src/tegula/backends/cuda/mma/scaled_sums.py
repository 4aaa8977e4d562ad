"""Finds the products that are scaled before they join a total, as those of quantised blocks are.

    total += dot(a, b) * scales      ->      total = mma a, b, total, scales {narrow_depth=128}

As written, this holds two whole sums. Where the registers cannot, the `mma` takes over the arithmetic, and does it for
one instruction's tile at a time.
"""

import math
from typing import NamedTuple

from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.mma.warpgroups import BESIDE_ACCUMULATORS, consumer_registers
from tegula.backends.cuda.notes import Notes
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import NARROW_DEPTHS, is_fp8


class ScaledSum(NamedTuple):
    total: Value
    scales: list[Value]
    arithmetic: list[Op]  # the multiplications, and then the addition


def scaled_sum(product: Op, region: Region) -> ScaledSum | None:
    """For a product of the region that starts from zero, and is only multiplied and added to what a loop carries."""
    if not product.operands[2].is_zero:
        return None
    users = users_of(region)
    value = product.result
    others = []
    arithmetic: list[Op] = []
    while not arithmetic or arithmetic[-1].name == "mul":
        user, *more = users.get(value, [region])
        if more or not isinstance(user, Op) or user.name not in ("mma_wait", "mul", "add") or user not in region.ops:
            return None
        if user.name == "mma_wait":
            value = user.results[user.operands.index(value)]
        else:
            others += [operand for operand in user.operands if operand is not value]
            arithmetic.append(user)
            value = user.result
    *scales, total = others
    return ScaledSum(total, scales, arithmetic) if scales and total in region.arguments else None


def fuse_scaled_sums(kernel: Kernel, notes: Notes) -> None:
    for region in kernel.body.regions():
        for product in [op for op in region.ops if op.name == "mma" and _needs_pieces(op, kernel)]:
            if found := scaled_sum(product, region):
                addition = found.arithmetic[-1]
                product.operands[2:] = [found.total, *found.scales]
                product.attributes["narrow_depth"] = product.operands[0].shape[-1]
                # The scales may be made after the product, so it takes the addition's place.
                region.ops.remove(product)
                region.ops[region.ops.index(addition)] = product
                region.ops = [op for op in region.ops if op not in found.arithmetic]
                region.substitute({addition.result: product.result})
                notes.add(product, "dot: scaled and added in pieces, because the registers cannot hold two sums")


def _needs_pieces(product: Op, kernel: Kernel) -> bool:
    a = product.operands[0]
    depth = a.shape[-1]
    is_one_sum = depth in NARROW_DEPTHS and product["narrow_depth"] in (None, depth)
    warps = kernel.options.num_warps
    registers = 2 * math.prod(product.result.shape) // (warps * WARP) + BESIDE_ACCUMULATORS
    is_crowded = 0 < consumer_registers(warps) < registers
    return product["instruction"] == "wgmma" and is_fp8(a) and is_one_sum and is_crowded
