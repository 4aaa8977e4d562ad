"""The `mma` op by `wgmma` and by FMA, and the staging of its operands.

A `wgmma` of 64x256x64 in bf16 is a fence, four instructions that each take 16 of K, a commit, and perhaps a wait.
"""

import math

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.mma.mma_sync import emit_mma_sync
from tegula.backends.cuda.emit.mma.operands import A_WORDS, fragment_words, origin_along, ptx_types, slots, sum_operands
from tegula.backends.cuda.emit.shared_access import shifted, store_tile
from tegula.backends.cuda.emit.source import tight
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.layout.fragments import STEP_BYTES, WIDEST, Fragments, fragments_of
from tegula.backends.cuda.layout.indices import Index, IndexVariable, Point, placed
from tegula.backends.cuda.layout.layouts import WARP, Layout
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.backends.cuda.layout.views import beneath, viewed
from tegula.backends.cuda.schedule.registers import narrow_width
from tegula.errors import CompilationError
from tegula.ir.nodes import Op, Value
from tegula.ir.types import F32, F64, Type


def emit_stage(tiles: TileWriter, op: Op) -> None:
    tile = tiles.buffers.staged[op.result]
    allocation = tiles.buffer(tile, "a dot's operand")
    tile = tile.at(allocation.start)

    def read(point: Point) -> str:
        element = tiles.read(op.operands[0], point)
        return tiles.arithmetic.round_to_tf32(element) if op["tf32"] else element

    store_tile(tiles, tile, tiles.layouts[op], read)
    if tiles.uses_wgmma:
        tiles.line("fence_async_proxy();")  # `wgmma` reads through another path than the threads write
    tiles.barrier()
    tiles.homes[op.result] = tile
    tiles.allocations[op.result] = allocation


def emit_mma(tiles: TileWriter, op: Op, in_place: bool, was_read: bool) -> None:
    """With `was_read`, the sum's registers may hold an earlier sum that something has read."""
    fragments = fragments_of(op, tiles.threads)
    accumulator = op.operands[2]
    total = tiles.homes.get(accumulator)
    # `wgmma` can be told to ignore what the registers hold.
    overwrites = op["instruction"] == "wgmma" and accumulator.is_zero and not op["narrow_depth"]
    if not (in_place and isinstance(total, Registers) and total.layout == fragments.accumulator):
        total = tiles.declare(op.result.name, op.result.type, fragments.accumulator)
        if not overwrites:
            tiles.assign(total, accumulator)
    tiles.homes[op.result] = total
    if op["instruction"] == "wgmma":
        _emit_wgmma(tiles, op, fragments, total, overwrites, was_read)
    elif op["instruction"] == "mma.sync":
        emit_mma_sync(tiles, op, fragments, total)
    else:
        _emit_fma(tiles, op, fragments, total)


def emit_mma_wait(tiles: TileWriter, op: Op) -> None:
    tiles.line(f"wgmma_wait<{op['pending']}>();")
    for source, result in zip(op.operands, op.results, strict=True):
        home = tiles.homes[source]
        assert isinstance(home, Registers)
        tiles.homes[result] = home
        tiles.line(f"pin({home.name});")  # so that the compiler moves no read in front of the wait


def _emit_wgmma(
    tiles: TileWriter, op: Op, fragments: Fragments, total: Registers, overwrites: bool, was_read: bool
) -> None:
    issuer = _Wgmma(tiles, op, fragments)
    if op["narrow_depth"]:
        _add_narrow_sums(tiles, issuer, total, op["narrow_depth"], op.operands[3:])
        return
    issuer.fence(None if overwrites else total.name, was_read)
    with tiles.each(issuer.steps) as step, tiles.each(issuer.bands) as band, tiles.each(issuer.parts) as part:
        sums = [f"{total.name} + {issuer.first_register(band, half, part)}" for half in (0, 1)]
        issuer.issue(sums, step, band, part, f"{step} > 0" if overwrites else "true")
    tiles.line("wgmma_commit();")
    if not op["in_flight"]:
        tiles.line("wgmma_wait<0>();")
        tiles.line(f"pin({total.name});")


def _add_narrow_sums(
    tiles: TileWriter, issuer: "_Wgmma", total: Registers, narrow_depth: int, scales: list[Value]
) -> None:
    """One instruction's tile at a time. While this group adds, the tensor cores serve another."""
    together = max(count for count in range(1, narrow_depth // STEP_BYTES + 1) if issuer.steps % count == 0)
    row = issuer.width // 4  # registers
    with (
        tiles.steps(issuer.steps // together) as run,
        tiles.steps(issuer.bands) as band,
        tiles.steps(issuer.parts) as part,
    ):
        narrow = tiles.source.name("narrow")
        tiles.line(f"float {narrow}[{2 * row}];")
        issuer.fence(None, was_read=issuer.steps // together * issuer.bands * issuer.parts > 1)
        with tiles.each(together) as step:
            issuer.issue([narrow, f"{narrow} + {row}"], run * together + step, band, part, f"{step} > 0")
        tiles.line("wgmma_commit();")
        tiles.line("wgmma_wait<0>();")
        tiles.line(f"pin({narrow});")
        with tiles.each(2) as half, tiles.each(row) as column:
            register = issuer.first_register(band, half, part) + column
            factors = [tight(tiles.read(scale, total.layout.point(register))) for scale in scales]
            tiles.line(f"{total[register]} += {' * '.join([f'{narrow}[{half * row + column}]', *factors])};")
        # Left alone, the compiler would put the additions off, and need new registers for the next narrow sum.
        tiles.line(f"pin({total.name});")


class _Wgmma:
    """A product as instructions: `steps` along K, for each of `bands` of 64 rows and `parts` of `width` columns."""

    def __init__(self, tiles: TileWriter, op: Op, fragments: Fragments) -> None:
        self.tiles = tiles
        a, b = op.operands[:2]
        self.a = a
        self.b = b
        self.down, self.across = op["warps"]
        a_tile, b_tile = (tiles.homes.get(beneath(value)[0]) for value in (a, b))
        has_warps = self.down * self.across * WARP <= tiles.threads
        if not (isinstance(b_tile, SharedTile) and tiles.target.has_wgmma and has_warps):
            raise CompilationError(op.location.report("wgmma needs sm_90a, its warps, and B in shared memory"))
        # An operand lies across if K is not its contiguous axis.
        self.b_across = b_tile.axis != beneath(b)[1][0]
        self.a_across = isinstance(a_tile, SharedTile) and a_tile.axis != beneath(a)[1][1]
        self.columns = op.result.shape[1] // self.across
        self.width = self._width(op, b_tile)
        self.step_depth = STEP_BYTES // a.element.size
        self.steps = a.shape[1] // self.step_depth
        self.bands = op.result.shape[0] // (16 * self.down)
        self.parts = self.columns // self.width
        self.words = None if isinstance(a_tile, SharedTile) else fragment_words(tiles, a, fragments.a(a.shape[1]), 1)
        self.call = _wgmma(tiles, op, self.width, bool(self.words), self.a_across, self.b_across)

    def _width(self, op: Op, b_tile: SharedTile) -> int:
        """The most columns of one instruction that divide the group's own."""
        if op["narrow_depth"]:
            return narrow_width(op, self.tiles.threads // WARP)
        unit = 16 if self.a.element.is_integer else 8
        if self.b_across and self.columns > WIDEST:
            unit = b_tile.width // 2  # each part must start on a slab
        return next((width for width in range(WIDEST, 0, -unit) if self.columns % width == 0), 8)

    def first_register(self, band: Index, half: Index | int, part: Index) -> Index:
        """Of the sum, in a thread's upper or lower row."""
        return (band * 2 + half) * (self.columns // 4) + part * (self.width // 4)

    def fence(self, sums: str | None, was_read: bool) -> None:
        if was_read:
            self.tiles.line("new_basic_block();")
        for array in filter(None, (self.words, sums)):
            self.tiles.line(f"pin({array});")
        self.tiles.line("wgmma_fence();")

    def issue(self, sums: list[str], step: Index, band: Index, part: Index, adds: str) -> None:
        tiles = self.tiles
        warp = Index.of(IndexVariable("warp", tiles.threads // WARP))
        depth = step * self.step_depth
        if self.words:
            left = [f"{self.words} + {(band * 2 + half) * (2 * self.steps) + step * 2}" for half in (0, 1)]
        else:
            row = band * (16 * self.down) + warp % self.down // 4 * 64
            left = [_descriptor(tiles, self.a, (row, depth), self.a_across)]
        column = warp // self.down % self.across * self.columns + part * self.width
        right = _descriptor(tiles, self.b, (depth, column), self.b_across)
        tiles.line(f"{self.call}({', '.join([*sums, *left, right, adds])});")


def _descriptor(tiles: TileWriter, operand: Value, corner: Point, across: bool) -> str:
    leaf, point = viewed(operand, corner)
    tile = tiles.homes[leaf]
    assert isinstance(tile, SharedTile)
    place = f"shared_base, {tile.start}, {tile.unswizzled(point) // 16}, {tile.slab_bytes if across else 16}"
    return tiles.bind("operand", "u64", f"wgmma_descriptor<{tile.width}>({place})")


def _wgmma(tiles: TileWriter, op: Op, width: int, from_registers: bool, a_across: bool, b_across: bool) -> str:
    """Defines the function for one instruction."""
    element = op.operands[0].element
    instruction = f"m64n{width}k{STEP_BYTES // element.size}.{'.'.join(ptx_types(op))}"
    count = width // 2  # registers of the sum
    if from_registers:
        a_place = "r"
        a_slots = slots(count, 4)
        a_parameters = "const u32* a_upper, const u32* a_lower"
        a_inputs = A_WORDS
        b_slot = count + 4
    else:
        a_place = "t" if a_across else "n"
        a_slots = f"%{count}"
        a_parameters = "u64 a"
        a_inputs = '"l"(a)'
        b_slot = count + 1
    name = f"ptx_wgmma_{instruction.replace('.', '_')}_{a_place}{'t' if b_across else 'n'}"
    operands = [slots(0, count), a_slots, f"%{b_slot}", "p"]  # `p` says whether to add to the sum
    if element.is_float:
        operands += ["1", "1"]  # the signs of A and B
    if element.size == 2:
        transposed = [b_across] if from_registers else [a_across, b_across]
        operands += [str(int(flag)) for flag in transposed]
    text = f"wgmma.mma_async.sync.aligned.{instruction} {', '.join(operands)};"
    text = f"{{\\n.reg .pred p;\\nsetp.ne.b32 p, %{b_slot + 1}, 0;\\n{text}\\n}}"
    sums = c_type(op.result.element)
    header = f"DEVICE void {name}({sums}* upper, {sums}* lower, {a_parameters}, u64 b, bool adds)"
    body = f'  asm volatile("{text}"\n    : {sum_operands(op, width)}\n    : {a_inputs}, "l"(b), "r"((int)adds));'
    return tiles.source.define(name, f"{header} {{\n{body}\n}}")


def _emit_fma(tiles: TileWriter, op: Op, fragments: Fragments, total: Registers) -> None:
    a, b, _ = op.operands
    sums = op.result.scalar
    rank = len(op.result.shape)
    depth = math.gcd(a.shape[-1], 2 if sums == F64 else 4)

    def widened(operand: Value, layout: Layout, axis: int, start: Index) -> Registers:
        copy = tiles.declare("fragment", Type(sums, layout.extents), layout)
        with tiles.each(layout.registers) as register:
            element = tiles.read(operand, shifted(layout.point(register), origin_along(rank, axis, start)))
            tiles.line(f"{copy[register]} = {tiles.arithmetic.cast(element, operand.scalar, sums)};")
        return copy

    with tiles.steps(a.shape[-1] // depth, unroll=2) as step:
        left = widened(a, fragments.a(depth), -1, step * depth)
        right = widened(b, fragments.b(depth), -2, step * depth)
        with tiles.each(depth) as within, tiles.each(total.layout.registers) as register:
            point = total.layout.point(register)
            x = left.at(placed(point, rank - 1, within))
            y = right.at(placed(point, rank - 2, within))
            z = total[register]
            if sums.is_float:
                tiles.line(f"{z} = {'fmaf' if sums == F32 else 'fma'}({x}, {y}, {z});")
            else:
                tiles.line(f"{z} = add({z}, {x} * {y});")
