"""Loops and branches. What they carry or yield lives in variables that are declared in front of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.source import tight
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.schedule.dependences import viewed_tile
from tegula.ir.nodes import Op, Region, Value
from tegula.passes.rewriting import defined_in

EmitRegion: TypeAlias = Callable[[Region], None]


def emit_for(tiles: TileWriter, op: Op, emit_region: EmitRegion) -> None:
    body = op.regions[0]
    counter = body.arguments[0]
    variables = _carry(tiles, op)
    for total in _sums_of_held_factors(op):
        # Otherwise ptxas sets the first values among the products, and then waits for each of those in turn.
        tiles.line(f"pin({variables[body.arguments.index(total) - 1].name});")
    start, stop, step = (tight(tiles.read(bound)) for bound in op.operands[:3])
    name = tiles.source.name(counter.name)
    tiles.name_scalar(counter, name)
    _keep_rolled(tiles, op)
    stepping = f"{name} < {stop}; {name}++" if step == "1" else f"{name} < {stop} && {step} > 0; {name} += {step}"
    with inside_loop(tiles, op, f"for ({c_type(counter.element)} {name} = {start}; {stepping})"):
        emit_region(body)
        _yield(tiles, body, variables)


def _keep_rolled(tiles: TileWriter, loop: Op) -> None:
    if any(op.name in ("acquire", "wait", "mma") for op in loop.walk()):
        tiles.line("#pragma unroll 1")


def _sums_of_held_factors(loop: Op) -> list[Value]:
    """What a loop carries in flight, if its only product has a first factor that no trip changes."""
    body = loop.regions[0]
    products = [op for op in body.ops if op.name == "mma"]
    if len(products) != 1 or not products[0]["in_flight"]:
        return []
    factor, _, total = products[0].operands[:3]
    return [total] if total in body.arguments and viewed_tile(factor) not in defined_in(loop) else []


def emit_while(tiles: TileWriter, op: Op, emit_region: EmitRegion) -> None:
    test, body = op.regions
    variables = _carry(tiles, op)
    _keep_rolled(tiles, op)
    with inside_loop(tiles, op, "while (true)"):
        with tiles.block(""):  # so that the body, which changes the variables, recalls no copy of them
            emit_region(test)
            tiles.line(f"if (!{tight(tiles.read(test.results[0]))}) break;")
        emit_region(body)
        _yield(tiles, body, variables)


def emit_if(tiles: TileWriter, op: Op, emit_region: EmitRegion) -> None:
    then, otherwise = op.regions
    variables = [tiles.allocate(result) for result in op.results]
    with tiles.block(f"if ({tiles.read(op.operands[0])})"):
        emit_region(then)
        _yield(tiles, then, variables)
    if otherwise.ops or otherwise.results:
        with tiles.block("else"):
            emit_region(otherwise)
            _yield(tiles, otherwise, variables)


@contextmanager
def inside_loop(tiles: TileWriter, loop: Op, header: str) -> Iterator[None]:
    tiles.loops.append(loop)
    tiles.spilled = {}  # a copy from before the loop would be stale in its second trip
    with tiles.block(header):
        yield
    tiles.loops.pop()


def _carry(tiles: TileWriter, loop: Op) -> list[Registers]:
    """Declares the variables of a loop's carried values, which its regions' arguments and its results share."""
    variables = []
    # Counted from the end, since a `for` has its bounds and its counter in front.
    for at, result in enumerate(loop.results, -len(loop.results)):
        argument = loop.regions[-1].arguments[at]
        variable = tiles.declare(argument.name or result.name, result.type, tiles.layout_of(argument))
        tiles.assign(variable, loop.operands[at])
        tiles.homes[result] = variable
        for region in loop.regions:
            tiles.homes[region.arguments[at]] = variable
        variables.append(variable)
    return variables


def _yield(tiles: TileWriter, region: Region, variables: Sequence[Registers]) -> None:
    """Assigns the region's results, all as if at once."""
    pairs = zip(variables, region.results, strict=True)
    changes = [(variable, value) for variable, value in pairs if tiles.homes.get(value) != variable]
    copies = {}
    for variable, value in changes:
        # It may read a variable that an earlier assignment changes.
        if value.constant is None and tiles.homes.get(value) in (None, *variables):
            copies[variable] = tiles.declare("next", variable.type, variable.layout)
            tiles.assign(copies[variable], value)
    for variable, value in changes:
        if variable in copies:
            with tiles.each(variable.layout.registers) as register:
                tiles.line(f"{variable[register]} = {copies[variable][register]};")
        else:
            tiles.assign(variable, value)
    tiles.spilled = {}
