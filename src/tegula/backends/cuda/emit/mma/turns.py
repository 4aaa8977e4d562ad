"""The groups of 4 warps pass a turn around. Each waits at a barrier of its own, at which the one before it arrives."""

from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.tma.store_parts import GROUP
from tegula.ir.nodes import Op

_FIRST_BARRIER = 12  # the lower ones belong to the block, the consumers and each group's stores


def _call(tiles: TileWriter, name: str, instruction: str, group: str) -> str:
    body = f'asm volatile("{instruction} %0, {2 * GROUP};" :: "r"({_FIRST_BARRIER} + group) : "memory");'
    tiles.source.define(name, f"DEVICE void {name}(int group) {{ {body} }}")
    return f"{name}({group});"


def emit_take_turn(tiles: TileWriter, op: Op) -> None:
    tiles.line(_call(tiles, "ptx_await_turn", "bar.sync", "warp / 4"))


def emit_pass_turn(tiles: TileWriter, op: Op) -> None:
    groups = tiles.threads // GROUP
    with tiles.only_if(f"warp / 4 == {groups - 1}" if op["first"] else "true"):
        tiles.line(_call(tiles, "ptx_give_turn", "bar.arrive", f"(warp / 4 + 1) % {groups}"))
