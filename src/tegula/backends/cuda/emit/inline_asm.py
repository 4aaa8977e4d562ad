"""The user's inline PTX. As in Triton, `pack` elements of each operand fill as many registers as they need."""

import re

from tegula.backends.cuda.emit.arithmetic import TYPES_BY_CONSTRAINT, c_type
from tegula.backends.cuda.emit.elementwise import in_registers
from tegula.backends.cuda.emit.source import quoted
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import Registers
from tegula.errors import CompilationError
from tegula.ir.nodes import Op

_SIZES = {"h": 2, "r": 4, "l": 8, "f": 4, "d": 8}  # of a register, by its constraint
_PLACEHOLDER = re.compile(r"%|\$\$|\$(\d+)|\$\{(\d+)(?::\w)?\}")


def emit_inline_asm(tiles: TileWriter, op: Op) -> None:
    pack = op["pack"]
    sources = [in_registers(tiles, value, op.results[0]) for value in op.operands]
    results = [tiles.allocate(value, tiles.layout_of(op.results[0])) for value in op.results]
    count = results[0].layout.registers
    letters = _letters(op["constraints"])
    outputs: list[str] = []
    inputs: list[str] = []
    endings = []
    with tiles.each(-(-count // pack)) as group:
        for tile in results + sources:
            name, own = _declare_union(tiles, op, tile, letters[len(outputs) + len(inputs) :])
            words = [f'{letter}"({name}.words[{at}])' for at, letter in enumerate(own)]
            if tile in results:
                outputs += [f'"={word}' for word in words]
            else:
                inputs += [f'"{word}' for word in words]
            for at in range(pack):
                register = group * pack + at
                held = tile[register % count]  # the last group may reach past the registers
                if tile in results:
                    endings.append(f"if ({register} < {count}) {held} = {name}.at[{at}];")
                else:
                    tiles.line(f"{name}.at[{at}] = {held};")
        needed = len(outputs) + len(inputs)
        if needed != len(letters):
            raise CompilationError(op.location.report(f"the operands need {needed} constraints, not {len(letters)}"))
        keyword = "asm" if op["pure"] else "asm volatile"
        text = quoted(_PLACEHOLDER.sub(_in_cuda_syntax, op["text"]))
        tiles.line(f"{keyword}({text} : {', '.join(outputs)} : {', '.join(inputs)});")
        for ending in endings:
            tiles.line(ending)


def _letters(constraints: str) -> list[str]:
    """One for each register. A clobber, such as `~{memory}`, has none."""
    letters = [each.strip().lstrip("=&") for each in constraints.split(",")]
    return [letter for letter in letters if not letter.startswith("~")]


def _declare_union(tiles: TileWriter, op: Op, tile: Registers, letters: list[str]) -> tuple[str, list[str]]:
    """A variable that is both one pack of elements and the registers that hold them. Also gives the letters it took."""
    element = tile.type.element
    pack = op["pack"]
    needed = -(-pack * element.size // max(element.size, 4))
    own = letters[:needed]
    if len(own) < needed or len(set(own)) != 1 or _SIZES.get(own[0], 0) * needed < pack * element.size:
        message = f"the constraints {op['constraints']!r} do not fit {pack} elements of {element}"
        raise CompilationError(op.location.report(message))
    name = tiles.source.name("operand")
    tiles.line(
        f"union {{ {TYPES_BY_CONSTRAINT[own[0]]} words[{needed}]; {c_type(element)} at[{pack}]; }} {name} = {{}};"
    )
    return name, own


def _in_cuda_syntax(match: re.Match[str]) -> str:
    """Triton writes operands as LLVM does, as $0 or ${0}, and a dollar sign as $$. CUDA writes %0, and %% for %."""
    return {"%": "%%", "$$": "$"}.get(match[0]) or f"%{match[1] or match[2]}"
