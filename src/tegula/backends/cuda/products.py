"""Chooses each dot's instruction, how its warps divide the result, and where its operands lie."""

from dataclasses import dataclass, field
from itertools import pairwise

from tegula.backends.cuda.fragments import STEP_BYTES, WIDEST
from tegula.backends.cuda.layouts import WARP
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.targets import Target
from tegula.backends.cuda.views import beneath
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import OPS, Block, Window
from tegula.ir.types import F16, F32, F64
from tegula.passes.addresses import Addresses
from tegula.passes.flow import merges
from tegula.passes.recompute import REARRANGING
from tegula.passes.rewriting import rewrite

_BESIDE_WGMMA = 30  # registers
_FEWEST_REGISTERS = 32  # that any instruction can do with


def most_registers(kernel: Kernel, more_warps: int = 0) -> int:
    """What each thread starts with at most."""
    share = 65536 // ((kernel.options.num_warps + more_warps) * WARP) // 8 * 8
    return min(max(kernel.options.maxnreg or 255, _FEWEST_REGISTERS), 255, share)


def wgmma_registers(columns: int) -> int:
    """ptxas cannot spill what one instruction needs, and fails if threads start with less."""
    return min(columns, WIDEST) // 2 + _BESIDE_WGMMA


def choose_products(kernel: Kernel, target: Target, notes: Notes) -> None:
    chooser = _Chooser(
        target, kernel.options.num_warps, most_registers(kernel), Addresses(kernel), notes, merges(kernel.body)
    )
    chooser.chained = {
        source for op in kernel.body.walk() if op.name == "dot" for source in chooser.dots_behind(op.operands[0])
    }
    rewrite(kernel.body, chooser.lower)
    _stage_early(kernel.body)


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


@dataclass
class _Chooser:
    target: Target
    warps: int
    registers: int  # of a thread
    addresses: Addresses
    notes: Notes
    merges: dict[Value, list[Value]]
    chained: set[Op] = field(default_factory=set)  # dots whose result becomes another's A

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

    def lower(self, builder: Builder, dot: Op) -> Value | None:
        if dot.name != "dot":
            return None
        a, b, total = dot.operands
        if reason := self._needs_fma(dot):
            self.notes.add(dot, f"dot: FMA, because {reason}")
            return self._product(builder, self._staged(builder, a), self._staged(builder, b), total, "fma", (1, 1))
        # wgmma reads 8-bit and 32-bit operands from shared memory only with K contiguous. It can gather A itself.
        picky, tf32 = a.element.size != 2, a.element == F32
        a_across, b_across = picky and self._lies_across(a, -1), picky and self._lies_across(b, -2)
        if b_across and not a_across and (warps := self._warpgroups(total.shape[::-1], a)):
            self.notes.add(dot, "dot: wgmma with the operands exchanged, because K is not contiguous in the second")
            a, b, total = (builder.transpose(each, (1, 0)) for each in (b, a, total))
            product = self._product(builder, a, self._staged(builder, b, 0, tf32), total, "wgmma", warps, tf32)
            return builder.transpose(product, (1, 0))
        from_registers = not picky and bool(self.dots_behind(a))
        if warps := self._warpgroups(total.shape, a):
            gathered = a_across or (from_registers and warps[1] == 1)
            self.notes.add(dot, "dot: wgmma" + ", with A from registers" * gathered)
            a = a if gathered else self._staged(builder, a, 1 if picky else None, tf32)
            b = self._staged(builder, b, 0 if picky else None, tf32)
            return self._product(builder, a, b, total, "wgmma", warps, a_across and tf32)
        reason = ", because wgmma needs 64 rows for each 4 warps, registers for its whole sum, and no batch"
        self.notes.add(dot, "dot: mma.sync" + reason * self.target.is_hopper)
        if a.element.is_float and a.element.size == 1:
            a, b = builder.cast(a, F16), builder.cast(b, F16)
        warps = self._warp_grid(total, from_registers or dot in self.chained)
        a = a if from_registers and warps[1] == 1 else self._staged(builder, a, tf32=tf32)
        return self._product(builder, a, self._staged(builder, b, tf32=tf32), total, "mma", warps)

    def _needs_fma(self, dot: Op) -> str:
        a = dot.operands[0]
        if a.element == F64 or (a.element == F32 and dot["precision"] == "ieee"):
            return f"{a.element} was asked for in full precision"
        step = STEP_BYTES // a.element.size
        return f"K is not a multiple of {step}" if a.shape[-1] % step else ""

    def _lies_across(self, operand: Value, depth_axis: int) -> bool:
        """Whether the operand is loaded with another axis than K contiguous."""
        tile, axes = beneath(operand)
        load = tile.made_by("load", "block_load", "window_load")
        return bool(load and contiguous_axis(load, self.addresses) not in (-1, axes[depth_axis]))

    def _warpgroups(self, shape: tuple[int, ...], operand: Value) -> tuple[int, int] | None:
        if not self.target.is_hopper or self.warps % 4 or len(shape) != 2:
            return None
        for down in range(self.warps, 0, -4):
            across = self.warps // down
            # Groups side by side must start on a slab of B, where N may be the contiguous axis.
            unit = 64 if across > 1 and operand.element.size == 2 else 16 if operand.element.is_integer else 8
            if self.warps % down == 0 and shape[0] % (16 * down) == 0 and shape[1] % (unit * across) == 0:
                return (down, across) if wgmma_registers(shape[1] // across) <= self.registers else None
        return None

    def _warp_grid(self, total: Value, whole_rows: bool) -> tuple[int, int]:
        """Keeps each warp's part square, or its rows whole where they go from one dot to the next."""
        *_, m, n = total.shape
        down = across = 1
        while self.warps % (down * across * 2) == 0 and (16 * down < m or 8 * across < n):
            taller = 16 * down < m and (whole_rows or m / down >= n / across or 8 * across >= n)
            down, across = (down * 2, across) if taller else (down, across * 2)
        return down, across

    def _staged(self, builder: Builder, operand: Value, axis: int | None = None, tf32: bool = False) -> Value:
        """Stages the tile under the operand's transposes, so that these cost nothing."""
        tile, axes = beneath(operand)
        tile, axes = (tile, axes) if len(tile.shape) >= 2 and -1 not in axes else (operand, list(range(len(axes))))
        copies = {tile: builder.value("stage", [tile], tile.type, axis=-1 if axis is None else axes[axis], tf32=tf32)}
        builder.region.ops[-1].location = tile.op.location if tile.op else builder.location
        views = []
        while operand is not tile and operand.op:
            views.append(operand.op)
            operand = operand.op.operands[0]
        builder.region.ops += [view.copy(copies) for view in reversed(views)]
        return builder.region.ops[-1].result

    def _product(
        self,
        builder: Builder,
        a: Value,
        b: Value,
        total: Value,
        instruction: str,
        warps: tuple[int, int],
        mixed: bool = False,
    ) -> Value:
        return builder.value(
            "product", [a, b, total], total.type, instruction=instruction, warps=warps, interleaved=mixed
        )


def may_follow(first: Op, second: Op) -> bool:
    """Whether one `wgmma` can add to the other's sum without a wait, which takes instructions of one shape."""
    if any(op.attributes.get("instruction") != "wgmma" for op in (first, second)):
        return False
    return len({(op["warps"], op["interleaved"], op.operands[0].element.size) for op in (first, second)}) == 1


def chain_products(kernel: Kernel) -> None:
    """Leaves a `wgmma` in flight where the next op only adds to it: the hardware keeps such a chain in order."""
    users = users_of(kernel.body)
    for region in kernel.body.regions():
        for first, second in pairwise(op for op in region.ops if op.name not in REARRANGING):
            if may_follow(first, second) and users[first.result] == [second] and second.operands[2] is first.result:
                first.attributes["in_flight"] = True


def _stage_early(body: Region) -> None:
    """Moves each `stage` to the region that makes its tile, so that a loop does not stage what it does not change."""
    homes = {value: region for region in body.regions() for op in region.ops for value in op.results}
    homes |= {value: region for region in body.regions() for value in region.arguments}
    for region in list(body.regions()):
        for op in [op for op in region.ops if op.name == "stage" and homes[op.operands[0]] is not region]:
            home = homes[op.operands[0]]
            region.ops.remove(op)
            holder = next(at for at, outer in enumerate(home.ops) if any(op.result in o.operands for o in outer.walk()))
            home.ops.insert(holder, op)
