"""Products by `mma.sync`, in which each warp multiplies fragments that it holds in registers."""

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.mma.operands import A_WORDS, fragment_words, ptx_types, slots, sum_operands
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.layout.fragments import Fragments, step_depth
from tegula.backends.cuda.layout.layouts import Factor, Layout
from tegula.backends.cuda.layout.shared_tiles import SharedTile
from tegula.backends.cuda.layout.views import beneath
from tegula.ir.nodes import Op
from tegula.ir.ops import is_fp8
from tegula.ir.types import F64


def emit_mma_sync(tiles: TileWriter, op: Op, fragments: Fragments, total: Registers) -> None:
    """As `bands` of 16 rows by `parts` of 8 columns, for each step along K."""
    a, b, _ = op.operands
    depth = step_depth(a.element)
    call = _instruction(tiles, op)
    batches = _registers(tiles, sum(fragments.batch, ()))
    bands = _registers(tiles, fragments.rows) // 2
    parts = _registers(tiles, fragments.columns) // 2
    if not isinstance(tiles.homes.get(beneath(a)[0]), SharedTile):
        tiles.convert(a, fragments.a(a.shape[-1]))
    with tiles.steps(a.shape[-1] // depth) as step:
        left = fragment_words(tiles, a, fragments.a(depth), -1, step * depth)
        right = fragment_words(tiles, b, fragments.b(depth), -2, step * depth)
        with tiles.each(batches) as batch, tiles.each(bands) as band, tiles.each(parts) as part:
            rows = [(batch * bands + band) * 2 + half for half in (0, 1)]
            arguments = [f"{total.name} + {(row * parts + part) * 2}" for row in rows]
            arguments += [f"{left} + {row * 2}" for row in rows]
            arguments += [f"{right}[{(batch * 2 + half) * parts + part}]" for half in (0, 1)]
            tiles.line(f"{call}({', '.join(arguments)});")


def _registers(tiles: TileWriter, factors: tuple[Factor, ...]) -> int:
    return Layout((factors,), tiles.threads).registers


def _instruction(tiles: TileWriter, op: Op) -> str:
    """The function that adds one step's product to 16x8 of the sum."""
    a = op.operands[0]
    if a.element == F64:
        return "mma_f64_m16n8k8" if tiles.target.has_wide_f64_mma else "mma_f64_in_quarters"
    sums, *factors = ptx_types(op)
    type = c_type(op.result.element)
    instruction = f"m16n8k{step_depth(a.element)}.row.col.{'.'.join([sums, *factors, sums])}"
    name = f"ptx_mma_{instruction.replace('.', '_')}"
    text = f"mma.sync.aligned.{instruction} {slots(0, 4)}, {slots(4, 4)}, {slots(8, 2)}, {slots(0, 4)};"
    parameters = f"{type}* upper, {type}* lower, const u32* a_upper, const u32* a_lower, u32 b0, u32 b1"
    body = f'  asm volatile("{text}"\n    : {sum_operands(op, 8)}\n    : {A_WORDS}, "r"(b0), "r"(b1));'
    tiles.source.define(name, f"DEVICE void {name}({parameters}) {{\n{body}\n}}")
    return f"mma_then_add<{name}>" if is_fp8(a) else name
