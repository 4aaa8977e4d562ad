"""Estimates of the registers that a thread needs, made before tiles have layouts."""

import math

from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.mma.scaled_sums import scaled_sum
from tegula.backends.cuda.mma.warpgroups import consumer_registers, most_registers, narrow_columns
from tegula.backends.cuda.schedule.dependences import LOOPS, has_dots, is_innermost, viewed_tile
from tegula.backends.cuda.schedule.lookahead import concatenated, spread_down_columns
from tegula.backends.cuda.scheduled import in_shared_memory
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.passes.analysis.recompute import factored

BESIDE_TILES = 30  # registers, for a loop's counters, addresses and cursors
MODEST_SUMS = 64  # registers


def registers_of(value: Value, kernel: Kernel) -> int:
    """If the threads share the value evenly."""
    elements = math.ceil(math.prod(value.shape) / (kernel.options.num_warps * WARP))
    return math.ceil(elements * value.element.size / 4)


class Liveness:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.elsewhere = factored(kernel)
        self.rows = spread_down_columns(kernel.body) if any(map(has_dots, kernel.body.ops)) else set()
        # What is loaded only to be staged will go straight to shared memory.
        for value, users in users_of(kernel.body).items():
            is_staged = all(isinstance(user, Op) and user.name == "stage" for user in users)
            if is_staged and all(part.made_by("load", "block_load", "window_load") for part in concatenated(value)):
                self._leave_out(value)
            # An outer product of scales is worked out piece by piece, where its `mma` needs it.
            is_scale = all(isinstance(user, Op) and user.name == "mma" and value in user.operands[3:] for user in users)
            if is_scale and (product := value.made_by("mul")) and all(x.made_by("broadcast") for x in product.operands):
                self.elsewhere.add(value)

    def _leave_out(self, tile: Value) -> None:
        self.elsewhere.add(tile)
        if concat := tile.made_by("concat"):
            for half in concat.operands:
                self._leave_out(half)

    def peak(self, region: Region) -> int:
        """The most registers that hold tiles at once, between two of the region's ops."""
        own = {*region.arguments, *(value for op in region.walk() for value in op.results)}
        own.update(value for inner in region.regions() for value in inner.arguments)
        # What comes from outside is needed again in the next trip.
        live = {tile for op in region.ops for tile in self._stored(list(op.reads())) if tile not in own}
        live |= self._stored(region.results)
        held = self._total(live)
        most = held
        for op in reversed(region.ops):
            made = live.intersection(op.results)
            # A product in flight reads its first factor until its wait.
            awaited = [value.op for value in op.operands if value.op and op.name == "mma_wait"]
            needed = self._stored([*op.operands, *(product.operands[0] for product in awaited)]) - live
            live -= made
            live |= needed
            held += self._total(needed) - self._total(made)
            most = max(most, held)
        return most

    def _total(self, tiles: set[Value]) -> int:
        return sum(map(self.registers_of, tiles))

    def registers_of(self, tile: Value) -> int:
        # A row in a ring is read piece by piece, where it is used.
        is_held_row = tile in self.rows and not tile.made_by("fetch")
        quarter = math.prod(tile.shape) * tile.element.size // 16 if is_held_row else 0
        return max(registers_of(tile, self.kernel), quarter)

    def _stored(self, values: list[Value]) -> set[Value]:
        """The tiles in registers that the values are, or are views of."""
        tiles = map(viewed_tile, values)
        return {tile for tile in tiles if tile.shape and tile not in self.elsewhere and not in_shared_memory(tile)}


def narrow_width(product: Op, warps: int) -> int:
    return narrow_columns(product.result.shape[1] // product["warps"][1], math.prod(product.result.shape), warps)


def accumulator_registers(kernel: Kernel) -> int:
    warps = kernel.options.num_warps

    def held(loop: Op) -> int:
        products = [op for op in loop.walk() if op.name == "mma"]
        # A product that adds to another's result does so in the same registers.
        sums = sum(math.prod(op.result.shape) for op in products if not op.operands[2].made_by("mma"))
        # One that is scaled first has the total beside it.
        sums += sum(math.prod(op.result.shape) for op in products if scaled_sum(op, loop.regions[-1]))
        narrow = [narrow_width(op, warps) // 2 for op in products if op["narrow_depth"]]
        return sums // (warps * WARP) + max(narrow, default=0)

    loops = [op for op in kernel.body.walk() if op.name in LOOPS and (is_innermost(op) or _holds_a_product(op))]
    return max(map(held, loops), default=0)


def _holds_a_product(loop: Op) -> bool:
    return any(op.name == "mma" for op in loop.regions[-1].ops)


def consumer_budget(kernel: Kernel) -> int:
    """What each thread has beside a producer."""
    if accumulator_registers(kernel) > MODEST_SUMS:
        return consumer_registers(kernel.options.num_warps)
    return most_registers(kernel, 4)


def spare_registers(kernel: Kernel) -> int:
    """What a consumer has left beside its sums, and the few that a loop over products needs."""
    return consumer_budget(kernel) - accumulator_registers(kernel) - BESIDE_TILES
