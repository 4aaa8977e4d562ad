"""Runs a grid's programs in order, each until it ends or waits, and then those that wait until none is left."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tegula.backends.interpreter.arithmetic import convert
from tegula.backends.interpreter.dependences import Dependences
from tegula.backends.interpreter.memory import CheckedMemory, Extent
from tegula.backends.interpreter.program import Launch, Pause, Run, RunningProgram
from tegula.backends.interpreter.races import Clock, Ledger, Place
from tegula.backends.interpreter.values import Traced, dtype_of
from tegula.errors import CompilationError, LaunchError
from tegula.ir.nodes import Kernel
from tegula.ir.ops import CLOCK
from tegula.ir.types import F64, I64, Pointer


class _Task(NamedTuple):
    place: Place
    run: Run
    pause: Pause | None = None
    fingerprint: int = 0  # of the memory at the pause


def _check(kernel: Kernel) -> None:
    """Raises CompilationError if the kernel has something that cannot be interpreted."""
    if kernel.stage != "tile":
        raise CompilationError("the interpreter runs tile IR, and this is scheduled for a GPU")
    for op in kernel.body.walk():
        if op.name == "inline_asm" and op["text"] != CLOCK:
            advice = "Write it with the language's own functions, or run the kernel on a GPU."
            raise CompilationError(op.location.report("inline PTX cannot run in the interpreter", advice))


def run(kernel: Kernel, grid: Place, arguments: Sequence[int | float], extents: Sequence[Extent]) -> None:
    """Pointers are host addresses. `extents` has an entry for each array, in the order of the pointer parameters."""
    _check(kernel)
    with np.errstate(all="ignore"):
        dependences = Dependences(kernel)
        memory = CheckedMemory(extents, contested=max(grid) > 1)
        values = _bind(kernel, arguments, memory)
        pointers = dependences.written()
        pairs = zip(kernel.parameters, values, strict=True)
        memory.watch(None if pointers is None else {value.origin for each, value in pairs if each in pointers})
        launch = Launch(dependences, grid, memory)
        ledger = Ledger()

        def start() -> Iterator[_Task]:
            for number in range(grid[0] * grid[1] * grid[2]):
                place = (number % grid[0], number // grid[0] % grid[1], number // (grid[0] * grid[1]))
                yield _Task(place, RunningProgram(launch, Clock(ledger, place, number)).run(kernel.body, values))

        waiting = _advance(start(), memory)
        while waiting:
            if all(_is_stuck(task, memory) for task in waiting):
                raise _deadlock(waiting)
            # Going to and fro unwinds a chain of waits in one round, whichever way it points.
            waiting = _advance(reversed(waiting), memory)


def _bind(kernel: Kernel, arguments: Sequence[int | float], memory: CheckedMemory) -> list[Any]:
    if len(arguments) != len(kernel.parameters):
        raise LaunchError(f"{kernel.name} takes {len(kernel.parameters)} arguments, not {len(arguments)}")
    values: list[Any] = []
    for parameter, number in zip(kernel.parameters, arguments, strict=True):
        element = parameter.element
        if isinstance(element, Pointer):
            position = sum(type(each) is Traced for each in values)
            values.append(Traced(np.int64(I64.wrap(number)), memory.bind(int(number), position)))
        elif element.is_float:
            values.append(convert(np.float64(number), F64, element))
        else:
            values.append(dtype_of(element).type(element.wrap(number)))
    return values


def _is_stuck(task: _Task, memory: CheckedMemory) -> bool:
    return task.pause is not None and task.pause.stuck and task.fingerprint == memory.fingerprint


def _advance(tasks: Iterable[_Task], memory: CheckedMemory) -> list[_Task]:
    """Gives each program that can use one a turn, and returns those that have not ended."""
    waiting = []
    for task in tasks:
        if _is_stuck(task, memory):
            waiting.append(task)
        elif pause := next(task.run, None):
            waiting.append(_Task(task.place, task.run, pause, memory.fingerprint))
    return waiting


def _deadlock(waiting: list[_Task]) -> LaunchError:
    first = min(waiting, key=lambda task: task.place[::-1])
    count = len(waiting)
    assert first.pause
    others = f"All {count} programs that are left wait like this, and none is able"
    rest = others if count > 1 else "No other program is left"
    advice = f"{rest} to change what the loop depends on. Look for a lock that is not released or a flag never set."
    message = f"deadlock: program {first.place} never leaves this loop"
    return LaunchError(first.pause.loop.location.report(message, advice))
