"""What `wgmma` and `mma.sync` share: fragments packed in registers, and how they are spelled in inline PTX."""

from tegula.backends.cuda.emit.arithmetic import constraint
from tegula.backends.cuda.emit.shared_access import pack, renumbered, shifted
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.layout.indices import ZERO, Index, Point, placed
from tegula.backends.cuda.layout.layouts import Layout
from tegula.backends.cuda.layout.views import beneath
from tegula.ir.nodes import Op, Value
from tegula.ir.types import F32, F64

_PTX_TYPES = {"f32": "tf32", "i8": "s8", "f8e4": "e4m3", "f8e5": "e5m2"}
A_WORDS = '"r"(a_upper[0]), "r"(a_lower[0]), "r"(a_upper[1]), "r"(a_lower[1])'


def origin_along(rank: int, axis: int, index: Index) -> Point:
    return placed((ZERO,) * rank, axis % rank, index)


def fragment_words(tiles: TileWriter, operand: Value, layout: Layout, depth_axis: int, start: Index = ZERO) -> str:
    """An array with a fragment's elements packed in words, in the order of its registers."""
    rank = len(operand.shape)
    word_type, per_word = ("double", 1) if operand.element == F64 else ("u32", 4 // operand.element.size)
    name = tiles.source.name("fragment")
    vector = depth_axis % rank, per_word
    tile = beneath(operand)[0]
    rounds = operand.element == F32 and not _is_rounded(tiles, tile)

    def read(point: Point) -> str:
        element = tiles.read(operand, shifted(point, origin_along(rank, depth_axis, start)))
        return tiles.arithmetic.round_to_tf32(element) if rounds else element

    tiles.line(f"{word_type} {name}[{layout.registers // per_word}];")
    with tiles.each(layout.registers // per_word) as visit:
        # The hardware takes an operand's words from neighbouring registers, down the rows first. Loaded in any other
        # order, each would be moved before every instruction.
        word = renumbered(visit, layout, vector, (rank - 2, rank - 1))
        packed = pack(tiles, operand.element, read, layout.point(word, vector=vector), *vector)
        tiles.line(f"{name}[{word}] = bit_cast<{word_type}>({packed});")
    return name


def _is_rounded(tiles: TileWriter, tile: Value) -> bool:
    """Whether it became tf32 on its way into shared memory."""
    if fetch := tile.made_by("fetch"):
        tile = fetch.operands[0]
    if stage := tile.made_by("stage"):
        return bool(stage["tf32"])
    wait = tile.made_by("wait")
    if not wait:
        return False
    number = wait.results.index(tile)
    ring_ops = [user for user in tiles.users[wait.operands[0]] if isinstance(user, Op)]
    return all(op.attributes.get("tf32") for op in ring_ops if op.attributes.get("tile") == number)


def ptx_types(op: Op) -> tuple[str, str, str]:
    a, b = (_PTX_TYPES.get(value.element.name, value.element.name) for value in op.operands[:2])
    return "f32" if op.result.element == F32 else "s32", a, b


def slots(first: int, count: int) -> str:
    return f"{{{', '.join(f'%{first + at}' for at in range(count))}}}"


def sum_operands(op: Op, columns: int) -> str:
    """The accumulator as asm operands. A thread's two rows lie apart in its array, and the hardware mixes them."""
    letter = constraint(op.result.element)
    places = (
        f"{row}[{pair + at}]" for pair in range(0, columns // 4, 2) for row in ("upper", "lower") for at in (0, 1)
    )
    return ", ".join(f'"+{letter}"({place})' for place in places)
