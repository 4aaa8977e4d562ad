"""How the groups of 4 warps that issue `wgmma` divide a dot's result, and whether they compute its transpose instead.

A group takes a multiple of 64 rows, but any multiple of 8 columns, and a wide instruction reads less shared memory for
its arithmetic than a narrow one. So a tile of 208x128 or 16x64 gets `wgmma` as bᵀ aᵀ, and one of 256x128 a wider one.
"""

from typing import NamedTuple

from tegula.backends.cuda.fragments import WIDEST
from tegula.backends.cuda.layouts import WARP
from tegula.backends.cuda.views import beneath
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.ops import OPS, Block, Window
from tegula.ir.types import Shape
from tegula.passes.addresses import Addresses
from tegula.passes.flow import merges

SLAB = 64  # 16-bit elements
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


def contiguous_axis(load: Op, addresses: Addresses) -> int:
    """The axis along which an access's elements are neighbours in memory, or -1."""
    if load.name == "window_load":
        return 1 if Window.of(load.operands).strides[-1].constant == 1 else -1
    if load.name.startswith("block"):
        strides, shape = Block.of(load.operands).strides, (load.results or load.operands)[-1].shape
        runs = [side if stride.constant == 1 else 1 for side, stride in zip(shape, strides, strict=True)]
    else:
        runs = [addresses.contiguity(load.operands[0], axis) for axis in range(len(load.result.shape))]
    return max(range(len(runs)), key=lambda axis: (runs[axis], axis)) if max(runs, default=1) > 1 else -1


class Arranger:
    def __init__(self, kernel: Kernel) -> None:
        self.warps, self.registers = kernel.options.num_warps, most_registers(kernel)
        self.addresses, self.merges = Addresses(kernel), merges(kernel.body)
        dots = [op for op in kernel.body.walk() if op.name == "dot"]
        self.chained = {source for dot in dots for source in self.dots_behind(dot.operands[0])}  # they make an A
        self.independent = not self.chained and not any(self.dots_behind(dot.operands[1]) for dot in dots)

    def dots_behind(self, value: Value) -> list[Op]:
        """The dots whose accumulators reach the value element by element."""
        found, seen, pending = [], set(), [value]
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += self.merges.get(value, [])
                if op := value.made_by("dot", "product"):
                    found.append(op)
                elif value.op and OPS[value.op.name].elementwise:
                    pending += value.op.operands
        return found

    def lies_across(self, operand: Value, depth_axis: int) -> bool | None:
        """Whether the operand is loaded with another axis than K contiguous. None where no load tells."""
        tile, axes = beneath(operand)
        load = tile.made_by("load", "block_load", "window_load")
        axis = contiguous_axis(load, self.addresses) if load else -1
        return None if axis < 0 else axis != axes[depth_axis]

    def arrange(self, dot: Op, shape: Shape) -> Arrangement | None:
        """For a result of that shape, if `wgmma` can make one."""
        a, b, _ = dot.operands
        if self.warps % 4 or len(shape) != 2:
            return None
        a_across, b_across = self.lies_across(a, -1), self.lies_across(b, -2)
        direct, exchanged = self._divide(shape, b, b_across, False), self._divide(shape[::-1], a, a_across, True)
        # wgmma reads 8-bit and 32-bit operands from shared memory only with K contiguous. It can gather A itself.
        if a.element.size != 2 and (a_across or b_across):
            return direct if a_across else exchanged or direct
        # One dot's sum feeds another in registers only as it lies.
        wider = exchanged and (not direct or exchanged.columns > direct.columns < WIDEST)
        return exchanged if wider and self.independent else direct

    def _divide(self, shape: Shape, second: Value, lies_across: bool | None, exchanged: bool) -> Arrangement | None:
        for down in range(self.warps, 0, -4):
            across = self.warps // down
            # Groups side by side must each start on a slab of the second operand, unless K is its contiguous axis.
            in_slabs = across > 1 and second.element.size == 2 and lies_across is not False
            unit = SLAB if in_slabs else 16 if second.element.is_integer else 8
            if self.warps % down == 0 and shape[0] % (16 * down) == 0 and shape[1] % (unit * across) == 0:
                fits = wgmma_registers(columns := shape[1] // across) <= self.registers
                return Arrangement(columns, exchanged, (down, across)) if fits else None
        return None
