"""Runs one program. Its run is a generator, which pauses where the program may be waiting for another."""

import time
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tegula.backends.interpreter.accesses import Accesses
from tegula.backends.interpreter.dependences import Dependences
from tegula.backends.interpreter.evaluation import Evaluator, function_of, reduce, scan
from tegula.backends.interpreter.memory import CheckedMemory
from tegula.backends.interpreter.races import Clock, Place
from tegula.backends.interpreter.values import Array, Fault, bits_of, dtype_of, plain
from tegula.errors import LaunchError
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.ops import OPS, effects_of
from tegula.ir.templates import Cell, pieces
from tegula.ir.types import Pointer

_PATIENCE = 32  # turns of a loop that reads memory, before other programs get theirs


class Pause(NamedTuple):
    loop: Op
    stuck: bool  # whether nothing but a change to the memory can end the loop


Run: TypeAlias = Generator[Pause, None, list[Any]]


class Launch:
    """What all programs share."""

    def __init__(self, dependences: Dependences, grid: Place, memory: CheckedMemory) -> None:
        self.grid = grid
        self.memory = memory
        addressing = dependences.on_the_way_to_addresses()
        self.functions: dict[Op, Evaluator] = {
            op: function_of(op, op.result in addressing)
            for op in dependences.ops
            if not (OPS[op.name].effects or op.regions or op.name in ("program_id", "num_programs", "inline_asm"))
        }
        self.steering = {op: dependences.steering(op) for op in dependences.ops if op.name == "while"}
        self.polling = {op for op in self.steering if "read" in effects_of(op)}


class RunningProgram:
    def __init__(self, launch: Launch, clock: Clock) -> None:
        self.launch = launch
        self.place = clock.place
        self.accesses = Accesses(launch.memory, clock, bool(launch.steering))
        self.values: dict[Value, Any] = {}

    def run(self, region: Region, arguments: Sequence[Any]) -> Run:
        values = self.values
        functions = self.launch.functions
        values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            operands = [values[each] for each in op.operands]
            if function := functions.get(op):
                values[op.results[0]] = function(*operands)
                continue
            if op.name == "for":
                results = yield from self._count(op, operands)
            elif op.name == "while":
                results = yield from self._repeat(op, operands)
            elif op.name == "if":
                results = yield from self.run(op.regions[0 if operands[0] else 1], [])
            else:
                results = self._step(op, operands)
            values.update(zip(op.results, results, strict=True))
        return [values[each] for each in region.results]

    def _count(self, loop: Op, operands: list[Any]) -> Run:
        start, stop, step = (int(plain(each)) for each in operands[:3])
        carried = operands[3:]
        if step <= 0:
            return carried
        counter = dtype_of(loop.operands[0].element).type
        for count in range(start, stop, step):
            carried = yield from self.run(loop.regions[0], [counter(count), *carried])
        return carried

    def _repeat(self, loop: Op, carried: list[Any]) -> Run:
        """A turn that ends in the state in which it began would be repeated for ever, so the program pauses."""
        test, body = loop.regions
        steering = self.launch.steering[loop]
        before = None
        turns = 0
        while True:
            state = [plain(each).tobytes() for each, steers in zip(carried, steering, strict=True) if steers]
            stuck = before == (state, self.launch.memory.fingerprint)
            if stuck or (turns % _PATIENCE == _PATIENCE - 1 and loop in self.launch.polling):
                yield Pause(loop, stuck)
            before = state, self.launch.memory.fingerprint
            turns += 1
            if not (yield from self.run(test, carried))[0]:
                return carried
            carried = yield from self.run(body, carried)

    def _step(self, op: Op, operands: list[Any]) -> list[Any]:
        """An op that needs the program, but cannot pause it."""
        try:
            match op.name:
                case "program_id" | "num_programs":
                    return [np.int32((self.place if op.name == "program_id" else self.launch.grid)[op["axis"]])]
                case "reduce" | "scan":
                    return self._fold(op, [plain(each) for each in operands])
                case "inline_asm":  # the clock, since no other is let in
                    return [np.full(op.result.shape, time.monotonic_ns(), dtype_of(op.result.element))]
                case "print" if op["template"] is not None:
                    self._print_template(op, [plain(each) for each in operands])
                case "print":
                    self._print(op, [plain(each) for each in operands])
                case "assert" if not operands[0].all():
                    deed = f"fails an assertion: {op['message']}".removesuffix(": ")
                    raise Fault(deed, "", int(operands[0].argmin()))
                case "assert" | "assume" | "barrier":
                    pass
                case _:
                    result = getattr(self.accesses, op.name)(op, *operands)
                    return [result] if op.results else []
        except Fault as fault:
            shape = op.operands[-1].shape or (op.results[0].shape if op.results else ())
            index = ", ".join(map(str, np.unravel_index(fault.element or 0, shape)))
            who = f"element [{index}] of program {self.place}" if shape else f"program {self.place}"
            raise LaunchError((fault.op or op).location.report(f"{who} {fault.deed}", fault.advice)) from None
        return []

    def _fold(self, op: Op, tiles: list[Array]) -> list[Array]:
        def combine(left: list[Array], right: list[Array]) -> list[Array]:
            results = self._side_by_side(op.regions[0], left + right)
            shape = left[0].shape
            return [each if each.shape == shape else np.broadcast_to(each, shape) for each in results]

        if op.name == "reduce":
            return reduce(tiles, op["axis"], combine)
        return scan(tiles, op["axis"], op["reverse"], combine)

    def _side_by_side(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        """Runs a region of scalars on arrays of them. It has no effects, so every element can take every branch."""
        values = self.values
        values.update(zip(region.arguments, arguments, strict=True))
        for op in region.ops:
            operands = [plain(values[each]) for each in op.operands]
            if function := self.launch.functions.get(op):
                results = [plain(function(*operands))]
            elif op.name == "if":
                results = _choose(operands[0], *(self._side_by_side(arm, []) for arm in op.regions))
            elif op.name == "for":
                count, stop, step, *results = operands
                going = (step > 0) & (count < stop)
                while going.any():
                    results = _choose(going, self._side_by_side(op.regions[0], [count, *results]), results)
                    going = going & (count + step > count) & (count + step < stop)
                    count = count + step
            else:
                results = self._step(op, operands)
            values.update(zip(op.results, results, strict=True))
        return [plain(values[each]) for each in region.results]

    def _print_template(self, op: Op, tiles: list[Array]) -> None:
        parts = pieces(op)
        cells = [part for part in parts if isinstance(part, Cell)]
        texts = {cell: cell.conversion % np.asarray(tiles[cell.operand])[cell.position].item() for cell in cells}
        widths = [0] * len(tiles)
        for cell in cells:
            widths[cell.operand] = max(widths[cell.operand], len(texts[cell]) * cell.is_aligned)
        text = "".join(part if isinstance(part, str) else texts[part].rjust(widths[part.operand]) for part in parts)
        print(f"pid {self.place} {text}", flush=True)

    def _print(self, op: Op, tiles: list[Array]) -> None:
        lines = [] if tiles else [f"pid {self.place} {op['text']}"]
        for number, (value, tile) in enumerate(zip(op.operands, tiles, strict=True)):
            label = op["text"] + (f"(operand {number}) " if len(tiles) > 1 else "")
            for index in np.ndindex(value.shape):
                if op["hex"] or isinstance(value.element, Pointer):
                    shown = f"0x{int(bits_of(tile)[index]):0{2 * value.element.size}x}"
                else:
                    shown = f"{float(tile[index]):f}" if value.element.is_float else str(int(tile[index]))
                lines.append(f"pid {self.place} idx ({', '.join(map(str, index))}) {label}{shown}")
        print("\n".join(lines), flush=True)


def _choose(condition: Array, chosen: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    return [np.where(condition, *pair) for pair in zip(chosen, others, strict=True)]
