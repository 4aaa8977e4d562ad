"""Chooses each dot's instruction, how its warps divide the result, and where its operands lie.

A `stage` puts an operand in shared memory. The loop scheduler later replaces that of a loaded tile by a ring's.

    c = dot a, b, c      ->      c = mma (stage a), (stage b), c {instruction="wgmma", warps=[4, 1]}
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from tegula.backends.cuda.layout.fragments import MOST_BESIDE_PRODUCTS, step_depth
from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.views import beneath
from tegula.backends.cuda.mma.warpgroups import BESIDE_ACCUMULATORS, SLAB, Arrangement, Arranger, consumer_registers
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.schedule.lookahead import prologue_results
from tegula.backends.cuda.targets import Target
from tegula.ir.builder import Builder
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import is_fp8
from tegula.ir.types import F16, F32, F64
from tegula.passes.analysis.recompute import REARRANGING
from tegula.passes.rewriting import rewrite

_TRANSPOSED = (1, 0)


def choose_instructions(kernel: Kernel, target: Target, notes: Notes, as_written: bool) -> None:
    largest = max((math.prod(tile.shape) for op in kernel.body.walk() for tile in op.results), default=0)
    spills = largest > MOST_BESIDE_PRODUCTS * kernel.options.num_warps * WARP
    prologues = prologue_results(kernel) if target.has_wgmma else {}
    rewrite(kernel.body, _InstructionChooser(target, Arranger(kernel, as_written), notes, spills, prologues).lower)
    rewrite(kernel.body, _carry_transposed)
    _stage_early(kernel.body)


@dataclass
class _InstructionChooser:
    target: Target
    arranger: Arranger
    notes: Notes
    spills: bool  # whether tiles lie in local memory, where `wgmma` cannot add to them
    prologues: dict[Value, int]  # made from a ring's tiles, which a thread reads in any order

    def lower(self, builder: Builder, dot: Op) -> Value | None:
        if dot.name != "dot":
            return None
        a, b, total = dot.operands
        if reason := self._needs_fma(dot):
            self.notes.add(dot, f"dot: FMA, because {reason}")
            return self._mma(builder, self._staged(builder, a), self._staged(builder, b), total, "fma", (1, 1))
        from_registers = a.element.size == 2 and bool(self.arranger.dots_behind(a))
        tf32 = a.element == F32
        could_use_wgmma = self.target.has_wgmma and a.element != F64
        if could_use_wgmma and not self.spills and (arrangement := self._arrange(dot)):
            return self._wgmma(builder, dot, arrangement, from_registers)
        reason = ", because wgmma needs 64 rows for each 4 warps, registers for its whole sum, and no batch"
        self.notes.add(dot, f"dot: mma.sync{reason}" if could_use_wgmma else "dot: mma.sync")
        if is_fp8(a) and (reason := self._needs_f16(a, b)):
            self.notes.add(dot, f"dot: widened to float16, because {reason}")
            a = builder.cast(a, F16)
            b = builder.cast(b, F16)
        warps = self._warp_grid(total, from_registers or dot in self.arranger.chained)
        a_axis, b_axis = (-1, -2) if is_fp8(a) else (None, None)
        a = a if from_registers and warps[1] == 1 else self._staged(builder, a, a_axis, tf32)
        return self._mma(builder, a, self._staged(builder, b, b_axis, tf32), total, "mma.sync", warps)

    def _arrange(self, dot: Op) -> Arrangement | None:
        """A factor that is unpacked from bytes comes first if it can, since only the first may stay in registers."""
        a, b, total = dot.operands
        factors = self.arranger.factors(dot)
        if b.element.size == 2 and self.prologues.get(b) == 1 and a not in self.prologues:
            exchanged = factors.exchange(total.shape)
            if exchanged and self._stays_in_registers(b, total, exchanged):
                return exchanged
        return factors.arrange(total.shape)

    def _stays_in_registers(self, first: Value, total: Value, arrangement: Arrangement) -> bool:
        """Putting what a loop computes back in shared memory would cost a barrier in every trip."""
        if first.element.size != 2 or arrangement.warps[1] > 1 or first not in self.prologues:
            return False
        # What was loaded in 16 bits has taken these registers already.
        words = math.prod(first.shape) // 2 + math.prod(total.shape)
        needed = words // (self.arranger.warps * WARP) + BESIDE_ACCUMULATORS
        available = min(consumer_registers(self.arranger.warps) or 255, self.arranger.registers)
        return self.prologues[first] == 2 or needed <= available

    def _wgmma(self, builder: Builder, dot: Op, arrangement: Arrangement, from_registers: bool) -> Value:
        a, b, total = dot.operands
        columns, exchanged, warps = arrangement
        needs_k_contiguous = a.element.size != 2  # only 16-bit operands may lie across in shared memory
        tf32 = a.element == F32
        first_lies_across = self.arranger.lies_across(b, -2) if exchanged else self.arranger.lies_across(a, -1)
        across = needs_k_contiguous and bool(first_lies_across)
        gathered = across or (from_registers and warps[1] == 1 and not exchanged)
        gathered |= self._stays_in_registers(b if exchanged else a, total, arrangement)
        if exchanged:
            reason = "K is not contiguous in the second" if across else "that suits the tile's sides"
            if gathered and not across:
                reason = "the second then stays in registers"
            self.notes.add(dot, f"dot: wgmma with the operands exchanged, because {reason}")
            a, b, total = (builder.transpose(each, _TRANSPOSED) for each in (b, a, total))
        else:
            self.notes.add(dot, "dot: wgmma, with A from registers" if gathered else "dot: wgmma")
        a = a if gathered else self._staged(builder, a, 1 if needs_k_contiguous else None, tf32)
        b = self._staged(builder, b, 0 if needs_k_contiguous or (warps[1] > 1 and columns % SLAB) else None, tf32)
        if depth := dot["narrow_depth"]:
            self.notes.add(dot, f"dot: added in float32 after every {depth} of K")
        product = self._mma(builder, a, b, total, "wgmma", warps, interleaved=across and tf32, narrow_depth=depth)
        return builder.transpose(product, _TRANSPOSED) if exchanged else product

    def _needs_fma(self, dot: Op) -> str:
        a = dot.operands[0]
        if a.element == F32 and dot["precision"] == "ieee":
            return f"{a.element} was asked for in full precision"
        if a.element == F64 and not self.target.has_fast_f64_mma:
            return f"the tensor cores of {self.target.name} are no faster in float64"
        step = step_depth(a.element)
        return f"K is not a multiple of {step}" if a.shape[-1] % step else ""

    def _needs_f16(self, a: Value, b: Value) -> str:
        if not self.target.has_fp8_mma:
            return f"{self.target.name} has no mma.sync for fp8 in hardware"
        if self.arranger.lies_across(a, -1) or self.arranger.lies_across(b, -2):
            return "K is not contiguous in an operand, and ldmatrix cannot transpose bytes"
        return ""

    def _warp_grid(self, total: Value, whole_rows: bool) -> tuple[int, int]:
        """Keeps each warp's part square, or its rows whole where they go from one dot to the next."""
        *_, m, n = total.shape
        down = across = 1
        while self.arranger.warps % (down * across * 2) == 0 and (16 * down < m or 8 * across < n):
            if 16 * down < m and (whole_rows or m / down >= n / across or 8 * across >= n):
                down *= 2
            else:
                across *= 2
        return down, across

    def _staged(self, builder: Builder, operand: Value, axis: int | None = None, tf32: bool = False) -> Value:
        """Stages the tile under the operand's transposes, so that these cost nothing."""
        tile, axes = beneath(operand)
        if len(tile.shape) < 2 or -1 in axes:
            tile = operand
            axes = list(range(len(axes)))
        copies = {tile: builder.value("stage", [tile], tile.type, axis=-1 if axis is None else axes[axis], tf32=tf32)}
        builder.region.ops[-1].location = tile.op.location if tile.op else builder.location
        views = []
        while operand is not tile and operand.op:
            views.append(operand.op)
            operand = operand.op.operands[0]
        builder.region.ops += [view.copy(copies) for view in reversed(views)]
        return builder.region.ops[-1].result

    def _mma(
        self,
        builder: Builder,
        a: Value,
        b: Value,
        total: Value,
        instruction: str,
        warps: tuple[int, int],
        **how: object,
    ) -> Value:
        return builder.value("mma", [a, b, total], total.type, instruction=instruction, warps=warps, **how)


def _carry_transposed(builder: Builder, loop: Op) -> list[Value] | None:
    """Makes a loop carry an exchanged product's sum as it lies, so that the transposes within it cancel."""
    yielded = loop.regions[0].results if loop.name == "for" else []
    turns = {at: turn for at, value in enumerate(yielded) if (turn := value.made_by("transpose"))}
    places = [at for at, op in turns.items() if op["order"] == _TRANSPOSED and op.operands[0].made_by("mma", "for")]
    if not places:
        return None
    body = loop.regions[0]
    initial = loop.operands[3:]
    entry = Builder(Region(), loop.location)
    for at in places:
        initial[at] = builder.transpose(initial[at], _TRANSPOSED)
        body.results[at] = turns[at].operands[0]
        old = body.arguments[1 + at]
        body.arguments[1 + at] = Value(initial[at].type, old.name)
        body.substitute({old: entry.transpose(body.arguments[1 + at], _TRANSPOSED)})
    body.ops[:0] = entry.region.ops
    results = builder.loop(loop.operands[:3], initial, body, **loop.attributes)
    return [builder.transpose(value, _TRANSPOSED) if at in places else value for at, value in enumerate(results)]


def may_follow(first: Op, second: Op) -> bool:
    """Whether one `wgmma` can add to the other's sum without a wait, which takes instructions of one shape."""
    if any(op.attributes.get("instruction") != "wgmma" or op["narrow_depth"] for op in (first, second)):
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
