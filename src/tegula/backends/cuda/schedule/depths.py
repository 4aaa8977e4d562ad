"""Changes the stages that a kernel's hints ask for, to suit a multiprocessor's shared memory."""

import math
from dataclasses import replace

from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.schedule.dependences import LOOPS, has_dots, is_innermost
from tegula.backends.cuda.schedule.lookahead import LOADS, depth_of, feeding_dots, is_vector, may_have_a_ring
from tegula.ir.nodes import Kernel
from tegula.passes.rewriting import defined_in

# What a multiprocessor has.
REGISTER_FILE = 65536
SHARED_MEMORY = 228 * 1024
_BESIDE_SUMS = 56  # registers


def shallower(kernel: Kernel) -> Kernel | None:
    """A copy whose deepest rings have one stage less, unless it has none."""
    kernel = kernel.copy()
    loops = [op for op in kernel.body.walk() if op.name in LOOPS and may_have_a_ring(op, kernel)]
    if not loops:
        return None
    deepest = max(depth_of(loop, kernel) for loop in loops)
    for loop in loops:
        if loop.attributes.get("num_stages") == deepest:
            loop.attributes["num_stages"] = deepest - 1
    if kernel.options.num_stages == deepest:
        kernel.options = replace(kernel.options, num_stages=deepest - 1)
    return kernel


def deeper(kernel: Kernel) -> Kernel:
    """The kernel with two stages in place of a hint of one, if that would not cost it a block on a multiprocessor."""
    options = kernel.options
    loops = [op for op in kernel.body.walk() if op.name == "for" and is_innermost(op) and has_dots(op)]
    # Without dots there are no rings, and a second stage only lets loads start early.
    if options.num_stages != 1 or options.binding_hints or (not loops and any(map(has_dots, kernel.body.ops))):
        return kernel
    threads = max(options.num_warps, 4) * WARP
    for loop in loops:
        dots = [op for op in loop.walk() if op.name == "dot"]
        registers = min(sum(math.prod(dot.result.shape) for dot in dots) // threads + _BESIDE_SUMS, 255)
        blocks = max(REGISTER_FILE // (threads * registers), 1)
        factors = feeding_dots(loop.regions[0])
        sources = [op for op in loop.regions[0].ops if op.name in (*LOADS, "if")]  # see branches.py
        streamed = [tile for op in sources for tile in op.results if tile in factors]
        inside = defined_in(loop)
        lasting = {factor for dot in dots for factor in dot.operands[:2] if factor not in inside}
        size = sum(math.prod(tile.shape) * tile.element.size for tile in (*streamed, *streamed, *lasting))
        # A ring would truncate to tf32 what a load into registers rounds.
        rounds = any(tile.element.size > 2 and not is_vector(tile) for tile in streamed)
        if rounds or not streamed or size > SHARED_MEMORY // blocks:
            return kernel
    return replace(kernel, options=replace(options, num_stages=2))
