"""How the groups of 4 warps that issue `wgmma` divide a dot's result, and whether they compute its transpose instead.

A group takes a multiple of 64 rows, but any multiple of 8 columns, and a wide instruction reads less shared memory for
its arithmetic than a narrow one. So a tile of 208x128 or 16x64 gets `wgmma` as bᵀ aᵀ, and one of 256x128 a wider one.
"""

from typing import NamedTuple

from tegula.backends.cuda.layout.fragments import WIDEST
from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.views import beneath
from tegula.backends.cuda.schedule.lookahead import concatenated
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import OPS, Block, Window
from tegula.ir.types import Scalar, Shape
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.flow import merges

SLAB = 64  # 16-bit elements
# What a consumer thread may have once a producer's group of 4 warps has given up its own, by the number of warps.
CONSUMER_REGISTERS = {8: 232, 12: 160}
BESIDE_ACCUMULATORS = 40  # registers
_BESIDE_WGMMA = 30  # registers
_FEWEST_REGISTERS = 32  # that any instruction can do with


class Arrangement(NamedTuple):
    columns: int  # of one group
    exchanged: bool
    warps: tuple[int, int]  # down and across


def most_registers(kernel: Kernel, more_warps: int = 0) -> int:
    """What each thread starts with at most."""
    share = 65536 // ((kernel.options.num_warps + more_warps) * WARP) // 8 * 8
    return min(max(kernel.options.maxnreg or 255, _FEWEST_REGISTERS), 255, share)


def wgmma_registers(columns: int) -> int:
    """ptxas cannot spill what one instruction needs, and fails if threads start with less."""
    return min(columns, WIDEST) // 2 + _BESIDE_WGMMA


def consumer_registers(warps: int) -> int:
    """What each thread may have beside a producer, or 0 where there are too many for one."""
    return 255 if warps == 4 else CONSUMER_REGISTERS.get(warps, 0)


def narrow_columns(columns: int, elements: int, warps: int) -> int:
    """How many of a group's columns a narrow sum covers at a time, in the registers that the whole sum leaves.

    `elements` counts the whole sum. Wider instructions read less shared memory for their arithmetic.
    """
    spare = consumer_registers(warps) - elements // (warps * WARP) - BESIDE_ACCUMULATORS
    widths = [width for width in range(8, min(columns, WIDEST) + 1, 8) if columns % width == 0]
    return max(width for width in widths if width // 2 <= max(spare, _FEWEST_REGISTERS))


def contiguous_axis(load: Op, addresses: Addresses) -> int:
    """The axis along which an access's elements are neighbours in memory, or -1."""
    if load.name == "window_load":
        return 1 if Window.of(load.operands).strides[-1].constant == 1 else -1
    if load.name.startswith("block"):
        strides = Block.of(load.operands).strides
        shape = (load.results or load.operands)[-1].shape
        runs = [side if stride.constant == 1 else 1 for side, stride in zip(shape, strides, strict=True)]
    else:
        runs = [addresses.usual_contiguity(load.operands[0], axis) for axis in range(len(load.result.shape))]
    return max(range(len(runs)), key=lambda axis: (runs[axis], axis)) if max(runs, default=1) > 1 else -1


class Arranger:
    def __init__(self, kernel: Kernel, as_written: bool = False) -> None:
        self.warps = kernel.options.num_warps
        self.registers = most_registers(kernel)
        self.addresses = Addresses(kernel)
        self.merges = merges(kernel.body)
        dots = [op for op in kernel.body.walk() if op.name == "dot"]
        self.chained = {source for dot in dots for source in self.dots_behind(dot.operands[0])}  # they make an A
        self.may_exchange = not (as_written or self.chained or any(self.dots_behind(dot.operands[1]) for dot in dots))
        folds = [op for op in kernel.body.walk() if op.name in ("reduce", "scan") and op["axis"] == 1]
        self.with_rows_reduced = {dot for op in folds for tile in op.operands for dot in self.dots_behind(tile)}

    def dots_behind(self, value: Value) -> list[Op]:
        """The dots whose accumulators reach the value element by element."""
        found = []
        seen = set()
        pending = [value]
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += self.merges.get(value, [])
                if op := value.made_by("dot", "mma"):
                    found.append(op)
                elif value.op and OPS[value.op.name].elementwise:
                    pending += value.op.operands
        return found

    def lies_across(self, operand: Value, depth_axis: int) -> bool | None:
        """Whether the operand is loaded with another axis than K contiguous. None where no load tells."""
        tile, axes = beneath(operand)
        load = concatenated(tile)[0].made_by("load", "block_load", "window_load")
        axis = contiguous_axis(load, self.addresses) if load else -1
        return None if axis < 0 else axis != axes[depth_axis]

    def factors(self, dot: Op) -> "Factors":
        a, b, _ = dot.operands
        across = self.lies_across(a, -1), self.lies_across(b, -2)
        wants_rows = dot in self.with_rows_reduced
        return Factors(a.scalar, *across, self.warps, self.registers, self.may_exchange, wants_rows)


class Factors(NamedTuple):
    """All that decides how a dot's result is divided, but for its shape."""

    element: Scalar
    a_across: bool | None
    b_across: bool | None
    warps: int
    registers: int = 255
    may_exchange: bool = True  # one dot's sum feeds another in registers only as it lies
    wants_rows: bool = False  # whole in a warp, as a reduction along them does. Exchanged, each crosses all warps

    def arrange(self, shape: Shape) -> Arrangement | None:
        """None where `wgmma` cannot make such a result."""
        if self.warps % 4 or len(shape) != 2:
            return None
        direct = self._divide(shape, self.b_across, False)
        exchanged = self._divide(shape[::-1], self.a_across, True)
        # wgmma reads 8-bit and 32-bit operands from shared memory only with K contiguous. It can gather A itself.
        if self.element.size != 2 and (self.a_across or self.b_across):
            return direct if self.a_across else exchanged or direct
        wider = exchanged and (not direct or exchanged.columns > direct.columns < WIDEST)
        keeps_rows = self.wants_rows and direct and direct.warps[1] == 1
        return exchanged if wider and self.may_exchange and not keeps_rows else direct

    def exchange(self, shape: Shape) -> Arrangement | None:
        """The arrangement for the transposed result, whether or not it is the wider, unless it has another cost."""
        if self.warps % 4 or len(shape) != 2 or self.wants_rows or not self.may_exchange:
            return None
        return self._divide(shape[::-1], self.a_across, True)

    def cluster_axes(self, shape: Shape, blocks: int) -> list[int]:
        """The axes that a cluster could divide, the better first.

        It loads the same either way. So what counts is a block's instruction, and then its shared memory.
        """

        def merit(axis: int) -> tuple[int, int]:
            part = list(shape)
            part[axis] //= blocks
            arrangement = self.arrange(tuple(part))
            return min(arrangement.columns, WIDEST) if arrangement else 0, shape[axis]

        return sorted((-2, -1), key=merit, reverse=True)

    def _divide(self, shape: Shape, second_across: bool | None, exchanged: bool) -> Arrangement | None:
        for down in range(self.warps, 0, -4):
            across = self.warps // down
            # Groups side by side must each start on a slab of the second operand, unless K is its contiguous axis.
            in_slabs = across > 1 and self.element.size == 2 and second_across is not False
            unit = 16 if self.element.is_integer else 8
            if in_slabs:
                unit = SLAB
            if self.warps % down == 0 and shape[0] % (16 * down) == 0 and shape[1] % (unit * across) == 0:
                columns = shape[1] // across
                fits = wgmma_registers(columns) <= self.registers
                return Arrangement(columns, exchanged, (down, across)) if fits else None
        return None
