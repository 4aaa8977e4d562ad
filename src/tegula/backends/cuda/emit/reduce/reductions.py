"""Reductions: in each thread's registers, then across lanes, then across warps through shared memory.

A thread with several rows need not shuffle each at every step. It can hand half of them to its partner and take the
partner's other half, so that 8 rows across 32 lanes take 4 + 2 + 1 + 1 + 1 shuffles in place of 40.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tegula.backends.cuda.emit.arithmetic import c_type, literal
from tegula.backends.cuda.emit.control_flow import EmitRegion
from tegula.backends.cuda.emit.reduce.combiners import CombinerLambda
from tegula.backends.cuda.emit.shared_access import Reader, store_tile
from tegula.backends.cuda.emit.source import tight
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.layout.indices import ZERO, Index, Point, placed
from tegula.backends.cuda.layout.layouts import WARP, Layout
from tegula.backends.cuda.layout.reductions import (
    apart,
    crosses_warps,
    distances,
    halved,
    neutral_of,
    shared_out,
    sole_operation,
)
from tegula.backends.cuda.layout.shared_tiles import SharedTile, round_up
from tegula.ir.nodes import Op
from tegula.ir.types import F32, F64, I32, U8, U32, Scalar

_LANE_BITS = 5
_FLIPPED = "{0} ^ ({0} >> 31 & 0x7FFFFFFF)"
_UNFUSED_ADDITIONS = {F32: "__fadd_rn", F64: "__dadd_rn"}
_SHUFFLE = 3  # what one costs, in instructions of arithmetic
_LARGEST_BUFFER = 16 * 1024  # bytes of partial results. More go through the general exchange, in rounds


def emit_reduce_in_threads(tiles: TileWriter, op: Op, emit_region: EmitRegion) -> None:
    _Reduction(tiles, op, emit_region).leave_in_threads()


def emit_reductions(tiles: TileWriter, ops: list[Op], emit_region: EmitRegion) -> None:
    """Independent ones, with one barrier for all."""
    reductions = [_Reduction(tiles, op, emit_region) for op in ops]
    for reduction in reductions:
        reduction.within_warps()
    if crosses_warps(ops[0], tiles.layouts[ops[0]]):
        readers = _exchanged(tiles, reductions)
        with tiles.block(""):  # so that nothing read from the buffer is recalled when it holds something else
            for reduction in reductions:
                reduction.across_warps([readers[total] for total in reduction.totals])
    for reduction in reductions:
        reduction.finish()


def _exchanged(tiles: TileWriter, reductions: Sequence["_Reduction"]) -> dict[Registers, Reader]:
    """Lets every thread read the partial results of all warps."""
    forms = {total: _shared_form(total, each.axis) for each in reductions for total in each.totals}
    size = sum(round_up(tile.size, 16) for tile in forms.values())
    if size > min(_LARGEST_BUFFER, tiles.memory.room):
        return {total: partial(tiles.read_from, total) for total in forms}
    start = int(tiles.scratch_buffer(SharedTile(U8, (size,), 0, swizzled=False)).start)
    readers: dict[Registers, Reader] = {}
    for total, tile in forms.items():
        store_tile(tiles, tile.at(start), total.layout, total.at)
        readers[total] = partial(tiles.read_from, tile.at(start))
        start += round_up(tile.size, 16)
    tiles.barrier()
    return readers


def _shared_form(partials: Registers, reduced: int) -> SharedTile:
    """Contiguous where threads hold runs or many lanes lie, and otherwise so that a thread reads all warps' at once."""
    layout = partials.layout

    def merit(axis: int) -> tuple[bool, int, bool]:
        lanes = math.prod(size for size, stride in apart(layout.axes[axis]) if 0 < stride < WARP)
        return layout.run(axis) > 1, lanes // 16, axis == reduced

    axis = max(range(len(layout.axes)), key=merit)
    return SharedTile(partials.type.element, layout.extents, axis, swizzled=False)


class _Reduction:
    def __init__(self, tiles: TileWriter, op: Op, emit_region: EmitRegion) -> None:
        self.tiles = tiles
        self.op = op
        self.axis: int = op["axis"]
        self.layout = tiles.layouts[op]
        self.operation = sole_operation(op)
        self.padded = self.layout.extents[self.axis] > op.operands[0].shape[self.axis]
        self.combiner = CombinerLambda(tiles, op, emit_region, self.padded and not self.operation)
        factors = apart(self.layout.axes[self.axis])
        self.warps = [factor for factor in factors if factor.stride >= WARP]
        self.lanes = distances([factor for factor in factors if factor.stride < WARP])
        self.copies = self.lanes  # the distances between lanes that end up with the same results
        self.totals: list[Registers] = []
        self.wanted = self.layout.with_axis(self.axis)
        if tiles.layouts.get(op.results[0]) == (spread := shared_out(self.layout, self.axis)):
            self.wanted = spread
        self.steps: list[str] = []  # for `explain()`

    def leave_in_threads(self) -> None:
        self._within_threads(self.tiles.layouts[self.op.result])
        self.tiles.homes[self.op.result] = self.totals[0]
        self.tiles.notes.add(self.op, "reduction: within each thread until the loop ends")

    def _within_threads(self, kept: Layout) -> None:
        along = Layout((self.layout.axes[self.axis],), self.tiles.threads)
        self._fold(self._readers(), kept, along.registers, lambda step: along.point(step)[0])

    def within_warps(self) -> None:
        self._within_threads(self.layout.with_axis(self.axis, self.warps))
        halvings = self._halvings()
        for distance in self.lanes[:halvings]:
            self._halve(distance)
        self.copies = self.lanes[halvings:]
        if self._has_redux(self.copies):
            self._redux()
            self.steps.append("redux")
        elif self.lanes:
            self._butterfly(self.copies)
            self.steps.append("shuffles")
        if halvings:
            self.tiles.notes.add(self.op, "reduction: lanes share out a thread's rows as they shuffle")

    def across_warps(self, readers: Sequence[Reader]) -> None:
        count = math.prod(factor.size for factor in self.warps)
        kept = self.totals[0].layout.with_axis(self.axis, [])
        if self.wanted.registers < kept.registers:
            kept = Layout((*self.wanted.axes[: self.axis], (), *self.wanted.axes[self.axis :]), kept.threads)
        self.steps.append("shared memory")
        if self._has_redux(self.copies) and self._is_idempotent and count in (8, 16, 32):
            self._fold(readers, kept, 1, lambda _: kept.thread % count)
            self._redux()
            return
        # Lanes that hold the same share out the results of many warps, which saves registers and a long chain.
        sharers = 1
        if count >= 16 and count % 4 == 0:
            sharers = math.gcd(1 << len(self.copies), count // 4)
        sharing = sorted(self.copies)[: sharers.bit_length() - 1]
        share = count // sharers
        first = sum((kept.thread // distance % 2 * (share << bit) for bit, distance in enumerate(sharing)), ZERO)
        self._fold(readers, kept, share, lambda step: first + step)
        self._butterfly(sharing)

    def finish(self) -> None:
        tiles = self.tiles
        for value, total in zip(self.op.results, self.totals, strict=False):
            name = total.name if value.shape else total[ZERO]
            layout = total.layout.with_axis(self.axis)
            tiles.homes[value] = Registers(name, value.type, layout)
            if value.shape and layout != self.wanted:
                # Fetched once here, since each use would shuffle again.
                whole = tiles.declare(value.name, value.type, self.wanted)
                tiles.assign(whole, value)
                tiles.homes[value] = whole
        if self.steps:
            tiles.notes.add(self.op, "reduction: " + ", then ".join(self.steps))

    def _readers(self) -> list[Reader]:
        readers: list[Reader] = [partial(self.tiles.read, value) for value in self.op.operands]
        if not self.padded:
            return readers

        def is_inside(point: Point) -> str:
            return f"{point[self.axis]} < {self.op.operands[0].shape[self.axis]}"

        if not self.operation:
            return [*readers, is_inside]
        neutral = literal(neutral_of(self.operation), self.operation.result.scalar)
        return [lambda point: f"{is_inside(point)} ? {tight(readers[0](point))} : {neutral}"]

    def _fold(self, readers: Sequence[Reader], kept: Layout, count: int, place: Callable[[Index], Index]) -> None:
        """Combines `count` elements for each one of `kept`. `place` gives each step's coordinate on the axis."""
        self.totals = self.combiner.declare("partial", kept)
        with self.tiles.each(kept.registers) as register, self.tiles.each(count) as step:
            point = placed(kept.point(register), self.axis, place(step))
            values = self.combiner.bind([read(point) for read in readers])
            self.combiner.accumulate([total[register] for total in self.totals], values, step)

    def _halvings(self) -> int:
        """How many of the steps across lanes should halve the registers."""
        layout = self.totals[0].layout
        rows = layout.registers
        possible = 0
        while possible < len(self.lanes) and (half := halved(layout, self.lanes[possible])):
            layout = half
            possible += 1
        if self.wanted.registers < rows:
            return possible
        # Every lane needs every result, so they must be fetched back. Halving also selects twice for each shuffle.
        step = _SHUFFLE + len(self.op.regions[0].ops) / len(self.op.operands)
        left = layout.registers
        halving = (rows - left) * (step + 2)
        halving += left * (len(self.lanes) - possible) * step  # the steps that have nothing left to halve
        halving += rows * _SHUFFLE
        plain = rows * step * (1 if self._has_redux(self.lanes) else len(self.lanes))
        return possible if halving < 0.75 * plain else 0

    def _halve(self, distance: int) -> None:
        tiles = self.tiles
        layout = halved(self.totals[0].layout, distance)
        assert layout
        halves = self.combiner.declare("partial", layout)
        is_upper = f"thread & {distance}"
        with tiles.each(layout.registers) as register:
            pairs = [(total[register], total[register + layout.registers]) for total in self.totals]
            mine = self.combiner.bind([f"{is_upper} ? {high} : {low}" for low, high in pairs])
            others = self.combiner.bind(
                [f"shuffle_xor({is_upper} ? {low} : {high}, {distance})" for low, high in pairs]
            )
            self._combine_in_order([half[register] for half in halves], mine, others, distance)
        self.totals = halves

    def _butterfly(self, lanes: Sequence[int]) -> None:
        for distance in lanes:
            with self.tiles.each(self.totals[0].layout.registers) as register:
                mine = [total[register] for total in self.totals]
                others = self.combiner.bind([f"shuffle_xor({each}, {distance})" for each in mine])
                self._combine_in_order(mine, mine, others, distance)

    def _combine_in_order(self, outs: list[str], mine: list[str], others: list[str], distance: int) -> None:
        """A row must get the same bits in whichever lane it is. One commutative op gives them in either order."""
        if not self.operation:
            for own, other in zip(mine, others, strict=True):
                self.tiles.line(f"swap_if(thread & {distance}, {own}, {other});")
        elif self.operation.name == "add" and (add := _UNFUSED_ADDITIONS.get(self.operation.result.scalar)):
            # Fused with the product that made it, a lane's own term would be more exact than its partner's copy.
            self.tiles.line(f"{outs[0]} = {add}({mine[0]}, {others[0]});")
            return
        self.combiner.combine(outs, mine, others)

    @property
    def _is_idempotent(self) -> bool:
        return self.operation is not None and self.operation.name in ("min", "max", "and", "or")

    def _has_redux(self, lanes: Sequence[int]) -> bool:
        """Whether one instruction combines these lanes. It would take the parts of a warp one after another."""
        operation = self.operation
        if not operation or len(lanes) < _LANE_BITS:
            return False
        if operation.result.element == F32:
            return operation.name in ("min", "max") and not operation["propagate_nan"]
        return operation.result.element in (I32, U32) and operation.name != "mul"

    def _redux(self) -> None:
        assert self.operation
        (total,) = self.totals
        with self.tiles.each(total.layout.registers) as register:
            combined = _across_a_warp(self.tiles, self.operation.name, self.operation.result.scalar, total[register])
            self.tiles.line(f"{total[register]} = {combined};")


def _across_a_warp(tiles: TileWriter, operation: str, element: Scalar, value: str) -> str:
    if element == F32:
        # With the other bits of negative floats flipped, floats order as integers do. Both ends stand for a NaN.
        bits = tiles.bind("bits", I32, f"bit_cast<int>({value})")
        losing = literal(I32.limits[operation == "min"], I32)
        key = f"{value} != {value} ? {losing} : {_FLIPPED.format(bits)}"
        winner = tiles.bind("winner", I32, _across_a_warp(tiles, operation, I32, key))
        return f"bit_cast<float>({_FLIPPED.format(winner)})"
    kind = "s32" if element.is_signed else "u32"
    if operation in ("and", "or", "xor"):
        kind = "b32"
    name = f"ptx_redux_{operation}_{kind}"
    statement = f'asm volatile("redux.sync.{operation}.{kind} %0, %1, 0xffffffff;" : "=r"(all) : "r"(mine));'
    tiles.source.define(name, f"DEVICE u32 {name}(u32 mine) {{ u32 all; {statement} return all; }}")
    return f"({c_type(element)}){name}({value})"
